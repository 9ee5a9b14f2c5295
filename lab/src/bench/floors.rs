//! What a broker takes from a client that does nothing else, and what it has counted.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::stream::Config as StreamConfig;
use futures_util::{StreamExt, TryStreamExt};
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::KafkaError;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::backlog::Shape;
use super::rig::{PARTITIONS, Rig, unique};
use crate::brokers;
use crate::process::output;

/// What an envelope, or the headers of a raw message, add to a payload.
const WRAPPING: usize = 150;
const PIPELINE: usize = 1000;

/// Messages a second, pipelined, of the relay's size and to as many keys or subjects.
pub async fn broker_alone(rig: &Rig, kind: &str, shape: Shape) -> Result<Option<f64>> {
    let (body, count, name) = ("x".repeat(shape.bytes + WRAPPING), shape.rows / 4, unique());
    let subjects = (0..count).map(|n| format!("{name}.orders:{}", n % shape.channels));
    let (client, start) = (brokers::nats(rig.nats.port).await?, Instant::now());
    match kind {
        "redis-pubsub" | "redis-streams" => {
            let options = format!(
                "-h 127.0.0.1 -p {} -c 8 -P {PIPELINE} -n {count} -r {} -q",
                rig.redis.port, shape.channels
            );
            let words = if kind == "redis-pubsub" {
                "PUBLISH orders:__rand_int__"
            } else {
                "XADD orders:__rand_int__ * message"
            };
            let mut benchmark = Command::new("redis-benchmark");
            benchmark.args(options.split(' ')).args(words.split(' ')).arg(body);
            output(benchmark).await?;
        }
        "nats" => {
            for subject in subjects {
                client.publish(subject, body.clone().into()).await?;
            }
            let _ = client.request(client.new_inbox(), "".into()).await;
        }
        "jetstream" => {
            let context = async_nats::jetstream::new(client);
            context
                .create_stream(StreamConfig {
                    name: name.clone(),
                    subjects: vec![format!("{name}.>")],
                    ..Default::default()
                })
                .await?;
            let publish = async |subject| {
                anyhow::Ok(context.publish(subject, body.clone().into()).await?.await.map(drop)?)
            };
            futures_util::stream::iter(subjects)
                .map(publish)
                .buffer_unordered(PIPELINE)
                .try_collect::<()>()
                .await?;
        }
        _ => return Ok(None),
    }
    let rate = count as f64 / start.elapsed().as_secs_f64();
    clear(rig, kind, &name).await?;
    Ok(Some(rate))
}

/// How many messages the broker has counted in all, or has stored under `name`.
pub async fn received(rig: &Rig, kind: &str, name: Option<&str>) -> Result<u64> {
    let figure_after = |text: &str, label: &str| {
        let digits = text
            .split_once(label)
            .map_or("0", |(_, rest)| rest.split(',').next().unwrap_or_default());
        digits.trim().parse::<u64>().context("a broker's count is no number")
    };
    match (kind, name) {
        ("redis-pubsub" | "redis-streams", _) => {
            let info: String = redis::cmd("INFO")
                .arg("commandstats")
                .query_async(&mut brokers::redis(rig.redis.port).await?)
                .await?;
            figure_after(
                &info,
                if kind == "redis-pubsub" {
                    "cmdstat_publish:calls="
                } else {
                    "cmdstat_xadd:calls="
                },
            )
        }
        ("nats", _) => {
            let (mut socket, mut page) = (
                tokio::net::TcpStream::connect(("127.0.0.1", rig.nats.monitor)).await?,
                String::new(),
            );
            socket.write_all(b"GET /varz HTTP/1.0\r\n\r\n").await?;
            socket.read_to_string(&mut page).await?;
            figure_after(&page, "\"in_msgs\":")
        }
        ("jetstream", Some(name)) => {
            Ok(async_nats::jetstream::new(brokers::nats(rig.nats.port).await?)
                .get_stream(name)
                .await?
                .cached_info()
                .state
                .messages)
        }
        ("kafka", Some(name)) => stored(&brokers::consumer(rig.kafka.port, name, 0)?, name),
        ("kafka-once", Some(name)) => {
            let (consumer, mut count) = (brokers::consumer(rig.kafka.port, name, PARTITIONS)?, 0);
            while let Ok(record) =
                tokio::time::timeout(Duration::from_secs(2), consumer.recv()).await
            {
                count += record.map(|_| 1)?;
            }
            Ok(count)
        }
        _ => Ok(0),
    }
}

/// The records of a topic that was written without transactions.
pub fn stored(consumer: &StreamConsumer, topic: &str) -> Result<u64> {
    let ends = (0..PARTITIONS).map(|partition| {
        Ok(consumer.fetch_watermarks(topic, partition, Duration::from_secs(20))?.1 as u64)
    });
    Ok(ends.sum::<Result<u64, KafkaError>>()?)
}

pub async fn clear(rig: &Rig, kind: &str, name: &str) -> Result<()> {
    match kind {
        "redis-streams" => {
            redis::cmd("FLUSHALL").exec_async(&mut brokers::redis(rig.redis.port).await?).await?
        }
        "jetstream" => {
            _ = async_nats::jetstream::new(brokers::nats(rig.nats.port).await?)
                .delete_stream(name)
                .await?
        }
        "kafka" | "kafka-once" => {
            let admin: AdminClient<_> = brokers::kafka(rig.kafka.port).create()?;
            ensure!(
                admin.delete_topics(&[name], &AdminOptions::new()).await?[0].is_ok(),
                "cannot delete a topic"
            );
        }
        _ => {}
    }
    Ok(())
}
