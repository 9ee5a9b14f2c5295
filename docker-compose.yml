# Runs PostgreSQL, Redis, NATS, Kafka, and two relays that divide the shards between them.
# To watch a message arrive, run each of these in its own terminal:
#
#   docker compose up --build
#   docker compose exec redis redis-cli psubscribe '*'
#   docker compose exec postgres psql -U shop -c "SELECT courier.publish('orders:1', '{}')"

x-relay: &relay
  build: .
  command: [run, --config, /etc/pgcourier.toml]
  environment:
    DATABASE_URL: postgres://shop:shop@postgres/shop
    REDIS_URL: redis://redis:6379
    NATS_URL: nats://nats:4222
    KAFKA_BROKERS: kafka:9092
  volumes:
    - ./config/compose.toml:/etc/pgcourier.toml:ro
  depends_on:
    postgres:
      condition: service_healthy
  restart: unless-stopped
  # Keep this longer than relay.drain_timeout, so that the relay can finish the batch in flight.
  stop_grace_period: 15s

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: shop
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, shop]
      interval: 1s
      retries: 60

  redis:
    image: redis:8
    ports: ["127.0.0.1:6379:6379"]

  nats:
    image: nats:2
    command: [--jetstream]
    ports: ["127.0.0.1:4222:4222"]

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:9092,CONTROLLER://:9093,OUTSIDE://:9094
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:9092,OUTSIDE://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT,OUTSIDE:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9094:9094"]

  relay-1: *relay
  relay-2: *relay
