//! Carrying out a plan. One table's failure leaves the others alone.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::json;

use super::plan::{Action, Plan, Step};
use super::section::Section;
use crate::capture::setup::{self, Locked, Locking};
use crate::capture::slot;
use crate::config::Via;
use crate::postgres::{Client, explain};
use crate::store::admin::captures::{self, Spec};
use crate::store::admin::sections::{self, StoredSection};
use crate::store::status::Problem;

/// One attempt, since other tables wait for their turn.
const LOCKING: Locking = Locking { attempt: Duration::from_millis(40), total: Duration::ZERO };
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Outcome {
    /// What was changed, a line for each table.
    pub(crate) done: Vec<String>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) warnings: Vec<Problem>,
    /// Whether there are steps that were not taken.
    pub(super) has_steps: bool,
    /// Whether one of those may work in a moment.
    is_locked_out: bool,
}

/// Applies the stored copies of the sections with these `names`. For up to `timeout`, it comes back to tables
/// that were locked.
pub(crate) async fn apply(client: &Client, names: &[String], timeout: Duration) -> Result<Outcome> {
    captures::lock(client).await?;
    let (start, mut done) = (Instant::now(), Vec::new());
    loop {
        let mut outcome = round(client, names, true).await?;
        done.append(&mut outcome.done);
        if !outcome.is_locked_out || start.elapsed() >= timeout {
            captures::unlock(client).await?;
            return Ok(Outcome { done, ..outcome });
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// Like [`apply`], but it takes no step and needs no lock.
pub(crate) async fn look(client: &Client, names: &[String]) -> Result<Outcome> {
    round(client, names, false).await
}

async fn round(client: &Client, names: &[String], takes_steps: bool) -> Result<Outcome> {
    let stored = sections::stored(client).await?;
    let ours = Vec::from_iter(stored.iter().filter(|section| names.contains(&section.name)));
    let sections =
        ours.iter().map(|stored| Section::from_stored(stored)).collect::<Result<Vec<_>>>()?;
    let mut plan = Plan::load(client, &sections, Some(&stored)).await?;
    let (steps, mut outcome) = (std::mem::take(&mut plan.steps), Outcome::default());
    if !takes_steps && !steps.is_empty() {
        return Ok(Outcome { has_steps: true, ..outcome });
    }
    let (mut has_slot, mut is_slot_drained) = (false, None);
    for step in &steps {
        let taken = match step.action {
            Action::Remove => remove(client, step, &mut is_slot_drained).await,
            _ => add_or_change(client, step, &mut has_slot).await,
        };
        match taken {
            Ok(done) => outcome.done.extend(done),
            Err(error) => {
                outcome.is_locked_out |= error.is::<Locked>();
                let (problem, fix) = describe_failure(step, &error);
                plan.problem(step.section, problem, fix);
            }
        }
    }
    if has_slot || is_slot_drained == Some(true) {
        slot::retire(client).await?;
    }
    record_problems(client, &ours, &plan).await?;
    let problems = plan.problems.into_iter().map(|(_, problem)| problem).collect();
    Ok(Outcome { problems, warnings: plan.warnings, ..outcome })
}

/// The spec that `step` needs, or why the table cannot have it. This changes nothing.
pub(crate) async fn spec_for(client: &Client, step: &Step<'_>) -> Result<Spec> {
    let settings = &step.section.settings;
    captures::build_spec(client, &step.table, settings.via.name(), &settings.options).await
}

async fn add_or_change(
    client: &Client,
    step: &Step<'_>,
    has_slot: &mut bool,
) -> Result<Option<String>> {
    let (Step { section, name, table, .. }, spec) = (step, spec_for(client, step).await?);
    let (settings, via) = (&section.settings, section.settings.via.name());
    if step.action == Action::Add {
        setup::check_new(client, &spec, settings.backfill).await?;
        if settings.via == Via::Logical && !*has_slot {
            slot::ensure(client, |text| tracing::info!("{text}")).await?;
            *has_slot = true;
        }
    }
    LOCKING
        .run(client, || {
            sections::apply(client, &section.name, table, via, &spec, settings.stores_text)
        })
        .await?;
    Ok(Some(match step.action {
        Action::Add => format!("capturing {name} via {via}"),
        _ => format!("changed the capture of {name}"),
    }))
}

/// The slot may still have the dropped table's last changes, and then the capture stays for now.
async fn remove(
    client: &Client,
    step: &Step<'_>,
    is_slot_drained: &mut Option<bool>,
) -> Result<Option<String>> {
    let Some(capture) = captures::find(client, &step.name).await? else { bail!("it is gone") };
    if capture.via == "logical" {
        if is_slot_drained.is_none() {
            *is_slot_drained = Some(slot::drains(client).await?);
        }
        if *is_slot_drained == Some(false) {
            return Ok(None);
        }
    }
    LOCKING.run(client, || captures::remove(client, &step.name)).await?;
    Ok(Some(format!("no longer capturing {}, which has been dropped", step.name)))
}

/// The problem, and what to do.
pub(crate) fn describe_failure(step: &Step<'_>, error: &anyhow::Error) -> (String, String) {
    let text = explain(error);
    let usual = match error.is::<Locked>() {
        true => "end the transactions that have written to it; a running relay keeps trying",
        false => {
            "fix the cause, or add the table to the section's except list; a running relay keeps trying"
        }
    };
    let (cause, fix) = text.split_once("\nhint: ").unwrap_or((&text, usual));
    // The hints are written for the command.
    let fix = fix.replace("--via trigger", "via = \"trigger\"");
    let fix = match fix.split_once("--column ") {
        Some((start, option)) => {
            format!("{start}columns = {{ {} }}", option.replace("=NAME", " = \"NAME\""))
        }
        None => fix,
    };
    (format!("[captures.{}] is not applied to {}: {cause}", step.section.name, step.name), fix)
}

async fn record_problems(
    client: &Client,
    sections: &[&StoredSection],
    plan: &Plan<'_>,
) -> Result<()> {
    for section in sections {
        let own = plan.problems.iter().filter(|(name, _)| *name == section.name);
        let problems = json!(Vec::from_iter(own.map(|(_, problem)| problem)));
        if problems != section.problems {
            sections::set_problems(client, &section.name, &problems).await?;
        }
    }
    Ok(())
}
