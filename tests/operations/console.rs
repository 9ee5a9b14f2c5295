//! The console in a real browser.

use serde_json::json;

use crate::support::{Broker, Browser, Db, Kind, Listener, Mode, built};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// Saves a screenshot of the page as `console.png` in Cargo's profile directory.
#[tokio::test]
async fn the_console_shows_delivery_and_retries_and_discards_dead_letters() {
    let db = Db::new().await;
    let (live, analytics) =
        (Broker::new(Kind::RedisPubSub, &db).await, Broker::new(Kind::Kafka, &db).await);
    let sinks =
        format!("{}{}record_key = '{{key}}'\n", live.sink("live"), analytics.sink("analytics"));
    let (listener, _second) =
        (Listener::start(&db, &format!("http.token = 'sesame'\n{sinks}")).await, db.relay(&sinks));
    let browser = Browser::start().await;
    browser.open(&listener.url("/")).await;
    browser.shows("#health", "token required").await;
    browser.submit("#token", "sesame").await;
    browser.shows("#health", "nothing needs attention").await;
    browser.shows("#sinks", &format!(":{}", listener.relay.id())).await;

    let order = "SELECT courier.publish('orders:' || n, jsonb_build_object('status', 'paid', 'total', n * 7 + (random() * 90)::int),
                                        key => n::text, type => 'OrderPaid') FROM generate_series(1, 42 + (random() * 30)::int) n";
    db.exec(&format!("{order}; SELECT courier.publish('refunds:7', '1'), courier.publish('refunds:7', '2', key => '7')")).await;
    browser.submit("#channel", "orders:42").await;
    let points: usize =
        std::env::var("PGCOURIER_TEST_CHART_POINTS").map_or(3, |points| points.parse().unwrap());
    let drawn = format!("document.querySelector('#throughput polyline').points.length >= {points}");
    crate::support::eventually("the chart is drawn", async || {
        db.exec(order).await;
        browser.value(&drawn).await == true
    })
    .await;
    browser.until("[...document.querySelector('#throughput polyline').points].some((point) => point.y < 100)").await;
    browser.shows("#events", "OrderPaid").await;
    browser.shows("#letters", "1 waiting behind it").await;
    browser.shows("#problems", "dead-letters list --sink analytics").await;
    std::fs::write(built("console.png"), browser.screenshot().await).unwrap();

    browser.click("#letters .retry").await;
    db.until("SELECT max(attempts) = 2 FROM courier.dead_letters").await;
    browser
        .value("(window.confirm = () => true, document.querySelector('#letters .discard').click())")
        .await;
    browser.shows("#letters", "None").await;
    db.until("SELECT count(*) = 0 FROM courier.dead_letters").await;

    let payload = format!(r#"{{"a": "{MARKUP}", "n": 12345678901234567890}}"#);
    db.exec(&format!("SELECT courier.publish('{MARKUP}/?#', '{payload}', headers => '{{\"a\": \"b\", \"data\": \"c\"}}')")).await;
    browser.value("document.querySelector('#channel').value = ''").await;
    browser.submit("#channel", &format!("{MARKUP}/?#")).await;
    browser
        .until(&format!("document.querySelector('#events code')?.innerText === {payload:?}"))
        .await;
    browser.shows("#letters", MARKUP).await;
    assert_eq!(browser.value("document.images.length").await, 0);
    let log = browser.call("/se/log", json!({"type": "browser"})).await;
    assert!(
        log.as_array()
            .unwrap()
            .iter()
            .all(|entry| entry["message"].as_str().unwrap().contains("401")),
        "{log}"
    );
}

#[tokio::test]
async fn a_page_from_another_origin_can_neither_read_nor_change_anything() {
    let db = Db::new().await;
    let broker = Broker::new(Kind::Nats, &db).await;
    let listener = Listener::start(&db, &broker.sink("live").replace("{channel}", "{key}")).await;
    let other = Listener::start(&db, &Mode::Polling.to_stdout()).await;
    db.publish("keyless", 1).await;
    db.until("SELECT count(*) = 1 FROM courier.dead_letters").await;
    let browser = Browser::start().await;
    browser.open(&other.url("/healthz")).await;
    let attempt = async |path, options| {
        browser
            .value(&format!(
                "fetch('{}', {options}).then((answer) => answer.text(), () => '')",
                listener.url(path)
            ))
            .await
    };
    assert_eq!(attempt("/v1/status", "{}").await, "");
    assert_eq!(
        attempt("/v1/dead-letters/1/discard", "{method: 'POST', mode: 'no-cors'}").await,
        ""
    );
    assert!(db.value::<bool>("SELECT NOT discarded FROM courier.dead_letters").await);
    browser.open(&listener.url("/healthz")).await;
    assert_eq!(attempt("/v1/dead-letters/1/discard", "{method: 'POST'}").await, "{\"marked\":1}");
}
