//! Both stores, driven by the same seeded random calls, give the same answers.

use std::collections::HashMap;

use jiff::Timestamp;
use pgcourier::channels::*;
use serde_json::json;

use super::stores::HOUR;
use crate::support::Db;

/// Makes random calls on a store, and returns each answer as text. Ids and epochs are random, so
/// they are replaced by numbers in order of appearance. Times are left out.
async fn transcript(store: &impl Store, seed: u64) -> Vec<String> {
    let (mut random, mut lines) = (fastrand::Rng::with_seed(seed), Vec::new());
    let (mut epochs, mut ids, mut cursors) =
        (vec!["stale".to_owned()], vec![uuid::Uuid::nil()], vec!["bad".to_owned()]);
    for _ in 0..150 {
        let channel = format!("{seed}:{}", random.u8(..2));
        let mut pick = |bound: usize| random.usize(..bound);
        macro_rules! with_some {
            ($request:expr, $($method:ident($value:expr)),+) => {{
                let mut request = $request;
                $(if pick(4) == 0 { request = request.$method($value); })+
                request
            }};
        }
        let (key, name, n) = (["a", "b", "é"][pick(3)], format!("n{}", pick(6)), pick(5) as i64);
        let epoch = epochs[epochs.len() - 1 - pick(epochs.len().min(3))].clone();
        let position =
            Position { offset: pick(12) as i64, epoch: (pick(2) == 0).then(|| epoch.clone()) };
        let headers = Headers::from([(name.clone(), key.into())]);
        let data = if pick(5) == 0 { Data::Bytes(vec![n as u8]) } else { json!([n]).into() };
        let publish = with_some!(
            Publish::new(&channel, data.clone()),
            key(key),
            kind(&name),
            headers(headers.clone()),
            idempotency_key(&name),
            sequenced(false)
        );
        let answer = match pick(16) {
            0 => format!("{:?}", store.publish(publish).await),
            1 => format!(
                "{:?}",
                store
                    .publish_batch(vec![publish.clone(), Publish::new(&channel, json!(n)), publish])
                    .await
            ),
            2..=7 => {
                let mode = [KeyMode::IfNew, KeyMode::IfExists][pick(2)];
                let request = with_some!(
                    Put::new(&channel, key, data),
                    kind(&name),
                    headers(headers),
                    idempotency_key(&name),
                    sequenced(pick(2) == 0),
                    ttl(HOUR),
                    key_mode(mode),
                    refresh_ttl(pick(3) == 0),
                    expected(position),
                    version(n),
                    version(n),
                    score(n - 2),
                    with_previous(true),
                    or_fail(true)
                );
                let request =
                    if pick(8) == 0 { request.version(n).version_epoch(key) } else { request };
                format!("{:?}", store.put(request).await)
            }
            8 | 9 => format!(
                "{:?}",
                store
                    .remove(with_some!(
                        Remove::new(&channel, key),
                        headers(headers),
                        idempotency_key(&name),
                        expected(position),
                        or_fail(true)
                    ))
                    .await
            ),
            10 | 11 => {
                let order = [Order::Key, Order::Score, Order::ScoreDescending][pick(3)];
                let request = with_some!(
                    State::new(&channel).order_by(order),
                    key(key),
                    after(&cursors[pick(cursors.len())]),
                    max_rows(n as i32),
                    epoch(epoch)
                );
                let page = store.state(request).await;
                cursors.extend(
                    page.iter().flat_map(|page| &page.entries).map(|entry| entry.cursor.clone()),
                );
                format!("{page:?}")
            }
            12 | 13 => {
                let request = with_some!(
                    History::new(&channel),
                    after(position),
                    before_offset(pick(12) as i64),
                    max_rows(n as i32),
                    newest_first(true)
                );
                format!("{:?}", store.history(request).await)
            }
            14 if pick(3) == 0 => {
                format!("epoch: Some({:?})", store.clear(&channel).await.unwrap())
            }
            14 => format!("{:?}", store.top(&channel).await),
            _ => {
                ids.push(
                    store
                        .schedule(with_some!(
                            Schedule::new(&channel, json!(n), Timestamp::now() + HOUR),
                            key(key),
                            idempotency_key(&name)
                        ))
                        .await
                        .unwrap(),
                );
                format!(
                    "{} {:?} {:?}",
                    ids[ids.len() - 1],
                    store.cancel(ids[pick(ids.len())]).await,
                    store.cancel_key(&channel, "a").await
                )
            }
        };
        for epoch in answer.split("epoch: Some(\"").skip(1).map(|rest| rest[..8].to_owned()) {
            if !epochs.contains(&epoch) {
                epochs.push(epoch);
            }
        }
        lines.push(answer);
    }
    let mut numbers = HashMap::new();
    let mut mask = |word: &str| match word {
        _ if word.parse::<Timestamp>().is_ok() => "time".into(),
        _ if word.parse::<uuid::Uuid>().is_ok() || epochs.iter().any(|epoch| epoch == word) => {
            let next = numbers.len();
            format!("#{}", numbers.entry(word.to_owned()).or_insert(next))
        }
        _ => word.to_owned(),
    };
    lines
        .iter()
        .map(|line| {
            line.split([' ', '(', ')', '"', ',']).map(&mut mask).collect::<Vec<_>>().join(" ")
        })
        .collect()
}

#[tokio::test]
async fn random_calls_get_the_same_answers_from_both() {
    let db = Db::new().await;
    let mut suppressions = String::new();
    for seed in 0..30 {
        let (real, model) = (
            transcript(&PgStore::on(&db.client), seed).await,
            transcript(&MemoryStore::new(), seed).await,
        );
        for (step, (real, model)) in real.iter().zip(&model).enumerate() {
            assert_eq!(real, model, "seed {seed}, step {step}");
        }
        suppressions += &real.concat();
    }
    let reasons = [
        "Idempotency",
        "Version",
        "KeyExists",
        "KeyNotFound",
        "PositionMismatch",
        "CannotResume",
        "Invalid",
    ];
    assert!(reasons.iter().all(|reason| suppressions.contains(reason)));
}
