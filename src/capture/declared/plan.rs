//! Comparing sections with the database. Only [`Plan::load`] does I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;

use super::section::Section;
use crate::postgres::Client;
use crate::store::admin::sections::{self, Candidate, Captured, StoredSection};
use crate::store::status::{Kind, Problem, shell_quote};

#[derive(Default)]
pub(crate) struct Plan<'a> {
    pub(crate) steps: Vec<Step<'a>>,
    /// What a section asks for and cannot have, by the section's name.
    pub(crate) problems: Vec<(&'a str, Problem)>,
    /// What works, but may not be what was meant.
    pub(crate) warnings: Vec<Problem>,
}

pub(crate) struct Step<'a> {
    pub(crate) section: &'a Section,
    pub(crate) action: Action,
    /// `schema.table`.
    pub(crate) name: String,
    /// The table's name as in SQL.
    pub(crate) table: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Add,
    Change,
    /// Its table has been dropped.
    Remove,
}

impl<'a> Plan<'a> {
    /// `stored` is `None` if our schema is not installed.
    pub(crate) async fn load(
        client: &Client,
        sections: &'a [Section],
        stored: Option<&[StoredSection]>,
    ) -> Result<Self> {
        let columns = Vec::from_iter(
            sections.iter().flat_map(|section| section.settings.options.named_columns()),
        );
        let mut tables = if sections.is_empty() {
            Vec::new()
        } else {
            sections::candidates(client, &columns).await?
        };
        let captures =
            if stored.is_some() { sections::captured(client).await? } else { Vec::new() };
        let partitions =
            HashSet::<u32>::from_iter(captures.iter().flat_map(|it| it.partitions.iter().copied()));
        tables.iter_mut().for_each(|table| table.needs_naming |= partitions.contains(&table.oid));
        Ok(Self::new(sections, stored.unwrap_or_default(), &tables, &captures))
    }

    fn new(
        sections: &'a [Section],
        stored: &[StoredSection],
        tables: &[Candidate],
        captures: &[Captured],
    ) -> Self {
        let mut plan = Self::default();
        let own = |captured: &Captured| {
            sections.iter().find(|it| Some(&it.name) == captured.capture.section.as_ref())
        };
        // These come first, because a new table may need the name.
        for captured in captures.iter().filter(|captured| captured.oid.is_none()) {
            let (name, action) = (captured.capture.name.clone(), Action::Remove);
            plan.steps.extend(own(captured).map(|section| Step {
                section,
                action,
                table: name.clone(),
                name,
            }));
        }
        let mut unselected: HashMap<_, _> =
            captures.iter().filter_map(|captured| Some((captured.oid?, captured))).collect();
        for table in tables {
            let captured = unselected.get(&table.oid).copied();
            // A renamed table is known by both its names, so that it does not fall from a section that names it,
            // and has its private columns, to one with a pattern.
            let first_name =
                captured.filter(|it| it.capture.section.is_some()).map(|it| &it.capture.name);
            let selects = |section: &Section| {
                section.selects(table).max(first_name.and_then(|name| section.matches(name)))
            };
            let best = sections.iter().filter_map(selects).max();
            match Vec::from_iter(sections.iter().filter(|it| best.is_some() && selects(it) == best))
                [..]
            {
                [] => continue,
                [section] => plan.compare(section, table, captured, sections, stored),
                [one, other, ..] => {
                    let problem = format!(
                        "{} is selected by both [captures.{}] and [captures.{}], so neither is applied to it",
                        table.name, one.name, other.name
                    );
                    plan.problem(one, problem, "add it to the except list of one of them");
                }
            }
            unselected.remove(&table.oid);
        }
        plan.warn_of_undeclared(unselected.into_values());
        sections.iter().for_each(|section| plan.warn_of_unused(section, tables));
        plan
    }

    fn compare(
        &mut self,
        section: &'a Section,
        table: &Candidate,
        captured: Option<&Captured>,
        sections: &[Section],
        stored: &[StoredSection],
    ) {
        let step = |action| Step {
            section,
            action,
            name: table.name.clone(),
            table: table.quoted.clone(),
        };
        let Some(Captured { capture, stores_text, .. }) = captured else {
            return self.steps.push(step(Action::Add));
        };
        let (name, wanted) = (&capture.name, &section.settings);
        let has_options =
            capture.via == wanted.via.name() && capture.spec.has_options(&wanted.options);
        let remove = format!("pgcourier capture remove {}", shell_quote(name));
        // Another deployment's section keeps the table, unless ours is the later one.
        let is_taken = |owner: &str| {
            sections.iter().all(|it| it.name != owner)
                && stored.iter().any(|it| it.name == owner && it.declared_at > section.declared_at)
        };
        match capture.section.as_deref() {
            None if has_options => {}
            None => self.warn(
                format!("{name} was captured by hand with other options, so [captures.{}] leaves it alone", section.name),
                format!("change it with pgcourier capture add --update, or let the section take over by running: {remove}"),
            ),
            Some(owner) if is_taken(owner) && has_options => {}
            Some(owner) if is_taken(owner) => self.problem(
                section,
                format!("{name} has the options of [captures.{owner}], which was declared later"),
                "select the table in only one of them, or change any setting of this one to make it the later",
            ),
            Some(_) if capture.via != wanted.via.name() || capture.spec.is_outbox() != wanted.options.outbox.is_some() => self.problem(
                section,
                format!("the settings of {name} are not applied, because via and outbox cannot change without a gap"),
                format!("change those back, or have the table captured anew by running: {remove}"),
            ),
            Some(owner) if owner != section.name || !has_options || *stores_text != wanted.stores_text => self.steps.push(step(Action::Change)),
            Some(_) => {}
        }
    }

    fn warn_of_undeclared<'c>(&mut self, unselected: impl Iterator<Item = &'c Captured>) {
        let mut by_section: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for Captured { capture, .. } in unselected {
            capture
                .section
                .iter()
                .for_each(|section| by_section.entry(section).or_default().push(&*capture.name));
        }
        for (section, mut names) in by_section {
            names.sort_unstable();
            self.warn(
                format!("[captures.{section}] in this configuration no longer selects these tables, which are still captured: {}", names.join(", ")),
                "to stop capturing one, run: pgcourier capture remove TABLE",
            );
        }
    }

    /// A name that matches nothing may be for the future, or may be misspelt.
    fn warn_of_unused(&mut self, section: &Section, tables: &[Candidate]) {
        let (name, selected) = (
            &section.name,
            Vec::from_iter(tables.iter().filter(|table| section.selects(table).is_some())),
        );
        for (text, pattern) in section.settings.tables.iter().zip(&section.tables) {
            if !tables.iter().any(|table| pattern.matches(&table.name)) {
                self.warn(
                    format!("[captures.{name}]: no table matches {text} yet"),
                    "check its spelling and its case, unless the table is yet to be created",
                );
            }
        }
        for column in section.settings.options.named_columns() {
            if !selected.is_empty()
                && !selected.iter().any(|table| table.columns.iter().any(|found| found == column))
            {
                self.warn(
                    format!("[captures.{name}]: none of its tables has a column {column} yet"),
                    "check its spelling and its case, unless the column is yet to be added",
                );
            }
        }
    }

    pub(super) fn problem(
        &mut self,
        section: &'a Section,
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.problems.push((&section.name, Kind::Capture.problem(problem, fix)));
    }

    fn warn(&mut self, problem: String, fix: impl Into<String>) {
        self.warnings.push(Kind::Capture.problem(problem, fix));
    }
}
