//! Every relative link in README.md and docs/ leads to a file, and to a heading if it names one.

use std::path::{Path, PathBuf};

/// The lines of a Markdown page that are outside fenced code blocks.
fn prose(page: &Path) -> Vec<String> {
    let mut in_code = false;
    let text = std::fs::read_to_string(page).unwrap();
    let outside_code = text.lines().filter(|line| {
        in_code ^= line.trim_start().starts_with("```");
        !in_code
    });
    outside_code.map(String::from).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &String| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|c| c.is_alphanumeric() || matches!(c, '-' | '_')).collect()
    };
    prose(page).iter().filter(|line| line.starts_with('#')).map(anchor).collect()
}

/// The targets of a page's links and images, except those on other sites.
fn relative_links(page: &Path) -> Vec<String> {
    let text = prose(page).join("\n");
    let targets = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
    targets.filter(|target| !target.contains("://")).map(String::from).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|found| found == anchor))
}

fn readme() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("README.md")
}

fn pages_in_docs() -> Vec<PathBuf> {
    let files = std::fs::read_dir(readme().with_file_name("docs")).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages_in_docs().into_iter().chain([readme()]) {
        let links = relative_links(&page).into_iter().filter(|link| !resolves(&page, link));
        broken.extend(links.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn the_readme_links_to_every_page() {
    let linked = Vec::from_iter(
        relative_links(&readme()).into_iter().map(|link| readme().with_file_name(link)),
    );
    for page in pages_in_docs() {
        assert!(linked.contains(&page), "README.md does not link to {}", page.display());
    }
}
