-- What brokers have acknowledged lately, and what they were found to have lost. See
-- definitions/broker_losses.sql.

CREATE TABLE @schema@.broker_receipts (
    sink            text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    topic           text COLLATE "C" NOT NULL,
    acknowledged_at timestamptz NOT NULL,
    position        bigint NOT NULL,
    id              text NOT NULL,
    oldest          timestamptz NOT NULL,
    settled         boolean NOT NULL DEFAULT false,
    PRIMARY KEY (sink, topic, acknowledged_at, position)
);

CREATE TABLE @schema@.broker_losses (
    sink        text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    topic       text COLLATE "C" NOT NULL,
    noticed_at  timestamptz NOT NULL DEFAULT now(),
    replay_from timestamptz,
    PRIMARY KEY (sink, topic)
);
