//! Imports point down the table in `docs/architecture.md`, no files import each other in a ring,
//! and no two types share a name. So each part of `src` can be read after the parts beneath it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module, such as `["engine", "machine", "hold"]`. The crate's root is empty.
type Module = Vec<String>;

/// Each module's code, without comments, strings' contents and tests.
struct Crate(BTreeMap<Module, String>);

impl Crate {
    fn read() -> Self {
        let mut modules = BTreeMap::new();
        read_into(&mut modules, Path::new("src"), &[]);
        assert!(modules.len() > 50, "src was not read");
        Self(modules)
    }

    /// Every path in the module's code that starts at `crate`, `super` or `self`, made absolute.
    fn paths(&self, module: &Module) -> Vec<Module> {
        let tokens = tokens(&self.0[module]);
        let mut paths = Vec::new();
        // Inside `mod name { .. }`, `super` is one level nearer.
        let (mut depth, mut inline) = (0, Vec::<(String, usize)>::new());
        for (at, token) in tokens.iter().enumerate() {
            match (*token, &tokens[at.saturating_sub(2)..at]) {
                ("{", before) => {
                    depth += 1;
                    if let ["mod", name] = before {
                        inline.push((name.to_string(), depth));
                    }
                }
                ("}", _) => {
                    inline.retain(|(_, opened)| *opened != depth);
                    depth -= 1;
                }
                (_, [.., "::"]) => {}
                ("crate" | "super" | "self", _) if tokens.get(at + 1) == Some(&"::") => {
                    let here = module.iter().chain(inline.iter().map(|(name, _)| name));
                    read_tree(&tokens[at..], here.cloned().collect(), &mut paths);
                }
                _ => {}
            }
        }
        paths
    }

    /// The file that defines what `path` names, through any re-exports.
    fn resolve(&self, path: &[String]) -> Module {
        let length =
            (0..=path.len()).rfind(|length| self.0.contains_key(&path[..*length])).unwrap();
        let (module, name) = (path[..length].to_vec(), path.get(length));
        let Some(name) = name else { return module };
        let code = tokens(&self.0[&module]);
        for at in (0..code.len()).filter(|at| code[*at] == "use") {
            let mut used = Vec::new();
            read_tree(&code[at + 1..], module.clone(), &mut used);
            let is_inside = |used: &&Module| {
                used.last() == Some(name)
                    && used.starts_with(&module)
                    && used.len() > length + 1
                    && self.0.contains_key(&used[..=length])
            };
            if let Some(inner) = used.iter().find(is_inside) {
                return self.resolve(inner);
            }
        }
        module
    }

    /// For each file, the other files that it uses.
    fn imports(&self) -> BTreeMap<Module, BTreeSet<Module>> {
        let imports = |module: &Module| {
            let files = self.paths(module).into_iter().map(|path| self.resolve(&path));
            files.filter(|file| file != module && !file.is_empty()).collect()
        };
        let files = self.0.keys().filter(|module| !module.is_empty());
        files.map(|module| (module.clone(), imports(module))).collect()
    }
}

fn read_into(modules: &mut BTreeMap<Module, String>, directory: &Path, parent: &[String]) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = (!["mod", "lib"].contains(&&*name)).then(|| name.clone());
        let module: Module = parent.iter().cloned().chain(own).collect();
        if name == "tests" || name == "fuzzing" {
            continue;
        } else if path.is_dir() {
            read_into(modules, &path, &module);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
            let code = code.join("\n").replace("\\\\", "").replace("\\\"", "").replace("'\"'", "");
            let code = code.replace("'{'", "").replace("'}'", "");
            modules.insert(module, code.split('"').step_by(2).collect());
        }
    }
}

/// Words, `::` and single marks.
fn tokens(mut code: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = code.trim_start().chars().next() {
        code = code.trim_start();
        let word = code.find(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let length = match word.unwrap_or(code.len()) {
            0 if code.starts_with("::") => 2,
            0 => first.len_utf8(),
            length => length,
        };
        tokens.push(&code[..length]);
        code = &code[length..];
    }
    tokens
}

/// Adds the paths of the tree at the start of `tokens`, such as `a::{b, c::d}`, and gives the rest.
fn read_tree<'a>(
    tokens: &'a [&'a str],
    mut path: Module,
    paths: &mut Vec<Module>,
) -> &'a [&'a str] {
    let (first, mut rest) = tokens.split_first().unwrap();
    match *first {
        "{" => {
            while rest[0] != "}" {
                rest = read_tree(rest, path.clone(), paths);
                rest = &rest[rest.iter().position(|token| [",", "}"].contains(token)).unwrap()..];
                rest = rest.strip_prefix(&[","]).unwrap_or(rest);
            }
            return &rest[1..];
        }
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" => {}
        name => path.push(name.to_owned()),
    }
    match rest {
        ["::", next, ..] if *next != "<" => read_tree(&rest[1..], path, paths),
        _ => {
            paths.push(path);
            rest
        }
    }
}

/// The rows of the table, from the top down. Each holds folders and files of `src`.
fn rows() -> Vec<Vec<String>> {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let table = page.split("| Under `src/` |").nth(1).unwrap().lines().skip(2);
    let cells = table.map_while(|line| line.split('|').nth(1));
    let name = |name: &str| name.trim_end_matches('/').trim_end_matches(".rs").to_owned();
    cells.map(|cell| cell.split('`').skip(1).step_by(2).map(name).collect()).collect()
}

#[test]
fn imports_point_down() {
    let (rows, mut faults) = (rows(), Vec::new());
    let row = |module: &Module| {
        let row = rows.iter().position(|row| row.contains(&module[0]));
        row.unwrap_or_else(|| panic!("docs/architecture.md does not list {}", module[0]))
    };
    for (module, used) in Crate::read().imports() {
        let upward = used.iter().filter(|used| used[0] != module[0] && row(used) <= row(&module));
        faults.extend(upward.map(|used| format!("{} uses {}", module.join("/"), used.join("/"))));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn no_files_import_each_other_in_a_ring() {
    let mut left = Crate::read().imports();
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > 300, "the imports were not read");
    loop {
        let (before, files) = (left.len(), left.clone());
        left.retain(|module, used| {
            used.retain(|used| files.contains_key(used));
            !used.is_empty() && files.values().any(|used| used.contains(module))
        });
        if left.len() == before {
            break;
        }
    }
    let show = |(module, used): (&Module, &BTreeSet<Module>)| {
        format!(
            "{} uses {:?}",
            module.join("/"),
            Vec::from_iter(used.iter().map(|it| it.join("/")))
        )
    };
    assert!(left.is_empty(), "{:#?}", Vec::from_iter(left.iter().map(show)));
}

#[test]
fn no_two_types_share_a_name() {
    let mut homes = BTreeMap::<String, Vec<String>>::new();
    for (module, code) in Crate::read().0 {
        for pair in tokens(&code).windows(2) {
            if let ["struct" | "enum" | "trait", name] = pair
                && *name != "$"
            {
                homes.entry(name.to_string()).or_default().push(module.join("/"));
            }
        }
    }
    assert!(homes.contains_key("OnceLayer"), "the types were not read");
    homes.retain(|_, files| files.len() > 1);
    assert!(homes.is_empty(), "{homes:#?}");
}
