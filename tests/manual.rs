//! Every page of the manual is listed and compiled, and its links work both in the repository and
//! in the rustdoc. rustdoc's own lint checks that the modules which they name exist.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const SOURCE: &str = "https://docs.rs/crate/tower-once/latest/source";

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

fn pages_and_readme() -> impl Iterator<Item = PathBuf> {
    pages().into_iter().chain(["README.md".into()])
}

fn all_markdown() -> impl Iterator<Item = PathBuf> {
    pages_and_readme().chain(["CHANGELOG.md".into(), "CONTRIBUTING.md".into()])
}

fn without_code(text: &str) -> String {
    text.split("```").step_by(2).collect()
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// The lines of the form `[label]: target`.
fn definitions(text: &str) -> BTreeMap<&str, &str> {
    text.lines().filter_map(|line| line.strip_prefix('[')?.split_once("]: ")).collect()
}

fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
}

/// Where a page's link to `target` must lead in the rustdoc.
fn in_rustdoc(target: &str) -> String {
    let (file, fragment) = target.split_at(target.find('#').unwrap_or(target.len()));
    match (file.strip_suffix(".md"), file.strip_prefix("../")) {
        (Some("../README"), _) => format!("crate{fragment}"),
        (Some(page), _) => format!("crate::manual::{}{fragment}", page.replace('-', "_")),
        (None, Some(path)) => format!("{SOURCE}/{path}"),
        (None, None) => format!("{SOURCE}/docs/{file}"),
    }
}

#[test]
fn every_page_is_in_the_readme_and_the_rustdoc() {
    let (readme, modules) = (read("README.md"), read("src/manual.rs"));
    for page in pages() {
        let name = page.file_stem().unwrap().to_str().unwrap();
        assert!(readme.contains(&format!("(docs/{name}.md)")), "the README lacks {name}");
        let module = format!(" {}: \"{name}.md\"", name.replace('-', "_"));
        assert!(modules.contains(&module), "src/manual.rs lacks{module}");
    }
}

#[test]
fn every_link_works_in_the_repository() {
    let mut broken = Vec::new();
    for page in all_markdown() {
        let text = without_code(&read(&page));
        let labels = definitions(&text);
        let by_label = between(&text, "][", "]").map(|label| match labels.get(label) {
            Some(target) => *target,
            None => panic!("{} does not define [{label}]", page.display()),
        });
        for link in between(&text, "](", ")").chain(by_label) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_heading = |line: &str| line.starts_with('#') && anchor(line) == fragment;
            let has_heading = || without_code(&read(&target)).lines().any(is_heading);
            let works = target.exists() && (fragment.is_empty() || has_heading());
            if !works && !link.starts_with("https://") {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_link_works_in_the_rustdoc() {
    let links = read("src/manual/links.md");
    let (links, mut faults) = (definitions(&links), Vec::new());
    for page in pages() {
        let text = without_code(&read(&page));
        for link in between(&text, "](", ")") {
            if !["https://", "#", "images/"].iter().any(|start| link.starts_with(start)) {
                faults.push(format!("{}: link to {link} by a label", page.display()));
            }
        }
        for (label, target) in definitions(&text) {
            let wanted = in_rustdoc(target);
            if links.get(label) != Some(&wanted.as_str()) {
                faults.push(format!("src/manual/links.md needs the line [{label}]: {wanted}"));
            }
            let is_packaged = |path| {
                ["src/", "examples/", "README"].iter().any(|start| str::starts_with(path, start))
            };
            if !target.strip_prefix("../").is_none_or(is_packaged) {
                faults.push(format!("{}: {target} is not in the package", page.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_crates_front_page_makes_the_readmes_promise() {
    let (readme, front_page) = (read("README.md"), read("src/lib.rs").replace("//! ", ""));
    let promise = between(&readme, "## The promise\n\n", "\n\n").next().unwrap();
    assert!(front_page.contains("\n# The promise\n") && front_page.contains(promise));
}

#[test]
fn the_recipe_for_a_whole_router_is_the_tested_one() {
    let tested = read("tests/stacks/router.rs");
    let recipe = between(&tested, "\nfn router(", "\n}\n").next().unwrap();
    assert!(read("docs/routes.md").contains(recipe));
}

#[test]
fn no_example_takes_the_user_from_a_header() {
    for page in pages_and_readme() {
        assert!(!read(&page).contains("Scope::header("), "{}", page.display());
    }
}
