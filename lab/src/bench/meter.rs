//! Measuring a drain: elapsed time, peak memory, and which process used the CPU.

use std::time::Instant;

use anyhow::{Context, Result};

use super::report::Report;
use crate::process::Process;

pub struct Meter<'a> {
    start: Instant,
    broker: Option<&'a Process>,
    /// The CPU seconds that the broker and the whole machine had used at the start.
    before: (f64, f64),
}

/// What a drain cost. Every field except `memory` is in seconds.
pub struct Cost {
    pub elapsed: f64,
    /// The relay's peak, in MB.
    pub memory: f64,
    relay: f64,
    broker: f64,
    machine: f64,
}

fn machine_cpu_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks = stat.lines().next().context("/proc/stat is empty")?.split_whitespace().skip(1);
    let ticks = ticks.map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    // The columns user, nice, system, irq and softirq. Columns 3 and 4 are idle and iowait.
    Ok([0, 1, 2, 5, 6].map(|at| ticks[at]).iter().sum::<f64>() / 100.0)
}

impl<'a> Meter<'a> {
    pub fn start(broker: Option<&'a Process>) -> Result<Self> {
        let before = (broker.map_or(Ok(0.0), Process::cpu_seconds)?, machine_cpu_seconds()?);
        Ok(Self { start: Instant::now(), broker, before })
    }

    /// `earlier` is the CPU seconds that the relay had already used at the start.
    pub fn stop(self, relay: &Process, earlier: f64) -> Result<Cost> {
        Ok(Cost {
            elapsed: self.start.elapsed().as_secs_f64(),
            memory: relay.memory("VmHWM")?,
            relay: relay.cpu_seconds()? - earlier,
            broker: self.broker.map_or(Ok(0.0), Process::cpu_seconds)? - self.before.0,
            machine: machine_cpu_seconds()? - self.before.1,
        })
    }
}

impl Cost {
    pub fn report(&self, report: &Report, name: &str, rows: u64) {
        report.add(name, rows as f64 / self.elapsed, "a second");
        report.add(format!("{name}: memory"), self.memory, "MB");
        let rest = self.machine - self.relay - self.broker;
        for (part, seconds) in
            [("relay", self.relay), ("broker", self.broker), ("PostgreSQL and the rest", rest)]
        {
            report.add(format!("{name}: {part}"), seconds * 1e6 / rows as f64, "µs each");
        }
    }
}
