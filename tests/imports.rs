//! The files of a module import each other in one direction, so each can be read after the last.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

/// Each file or folder in `directory`, with those beside it that its `use super::` lines name.
fn imports(directory: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if path.extension().is_some_and(|extension| extension == "rs") && name != "mod" {
            let text = fs::read_to_string(&path).unwrap();
            let used = text.lines().filter_map(|line| line.strip_prefix("use super::"));
            let siblings = used.filter_map(|path| path.split([':', ';']).next());
            imports.insert(name, siblings.map(str::to_owned).collect());
        }
    }
    imports
}

#[test]
fn no_files_import_each_other_in_a_ring() {
    for directory in ["engine", "engine/machine", "recovery", "response", "store/sql"] {
        let mut left = imports(&format!("src/{directory}"));
        assert!(left.values().any(|used| !used.is_empty()), "{directory} has no imports");
        let is_leaf = |used: &BTreeSet<_>, left: &BTreeMap<_, _>| {
            !used.iter().any(|name: &String| left.contains_key(name))
        };
        while let Some((leaf, _)) = left.iter().find(|(_, used)| is_leaf(used, &left)) {
            left.remove(&leaf.clone());
        }
        assert!(left.is_empty(), "a ring in src/{directory}: {left:#?}");
    }
}
