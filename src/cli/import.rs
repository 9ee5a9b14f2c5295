//! `pgcourier import`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::output::{plain, print};
use crate::config::{ConfigError, read_text};
use crate::debezium::import;

#[derive(clap::Subcommand)]
pub(super) enum Tool {
    /// Print the configuration that does what a Debezium connector does, and list what it cannot
    Debezium {
        /// The connector's configuration as JSON, as Kafka Connect's API takes or gives it; - is standard input
        file: PathBuf,
    },
}

pub(super) fn run(Tool::Debezium { file }: Tool) -> Result<()> {
    let unusable = |cause| {
        let hint = "give the connector's JSON, as from: curl CONNECT/connectors/NAME/config";
        ConfigError::new(format!("cannot import {}: {cause}", file.display()), hint)
    };
    let imported = open(&file)
        .and_then(read_text)
        .and_then(|text| import::translate(&text))
        .map_err(unusable)?;
    print(imported.configuration.trim_end())?;
    imported.notes.iter().for_each(|note| eprintln!("{}", plain(note)));
    Ok(())
}

fn open(file: &Path) -> Result<Box<dyn Read>, String> {
    if file == Path::new("-") {
        return Ok(Box::new(std::io::stdin()));
    }
    Ok(Box::new(std::fs::File::open(file).map_err(|error| error.to_string())?))
}
