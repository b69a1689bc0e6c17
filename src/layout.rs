//! Tests of the layout that docs/architecture.md describes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::Path,
    sync::LazyLock,
};

use regex::Regex;

/// Imports point down this list.
const LAYERS: [&str; 21] = [
    "cli",
    "ops",
    "services",
    "steps",
    "driver",
    "health",
    "archive",
    "rehearsal",
    "remote",
    "supply",
    "fleet",
    "node",
    "addons",
    "backup",
    "cluster",
    "etcd",
    "kubeadm",
    "pki",
    "host",
    "config",
    "base",
];

type Module = Vec<String>;

/// `a::{b, c::{d, e}}` gives `a::b`, `a::c::d` and `a::c::e`.
fn paths_in(tree: &str) -> Vec<Module> {
    let (mut paths, mut open, mut path) = (Vec::new(), Vec::new(), Module::new());
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[a-zA-Z0-9_]+|[{},]").unwrap());
    for token in TOKEN.find_iter(tree).map(|token| token.as_str()).chain([","]) {
        match token {
            "{" => open.push(path.clone()),
            "," | "}" => {
                let start = open.last().cloned().unwrap_or_default();
                paths.extend(Some(std::mem::replace(&mut path, start.clone())).filter(|path| *path != start));
                if token == "}" {
                    open.pop();
                    path = open.last().cloned().unwrap_or_default();
                }
            }
            word => path.push(word.into()),
        }
    }
    paths
}

/// What each module of the product names, by paths from the crate's root. Tests are left out.
fn imports() -> BTreeMap<Module, Vec<Module>> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let named = Regex::new(r"\buse ((?:crate|super|self)::[^;]+);|\b((?:crate|super)(?:::\w+)+)").unwrap();
    let test_part = Regex::new(r"#\[cfg\(test\)\]\n(pub.* )?(mod \w+|impl .*) \{").unwrap();
    let mut imports = BTreeMap::new();
    for file in walkdir::WalkDir::new(&source).into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
        let name = file.path().strip_prefix(&source).unwrap().to_string_lossy();
        let Some(name) = name.strip_suffix(".rs").filter(|name| !name.contains("tests")) else { continue };
        let module = Module::from_iter(name.split('/').filter(|part| *part != "mod").map(String::from));
        let text = std::fs::read_to_string(file.path()).unwrap();
        let product = test_part.split(&text).next().unwrap();
        let trees = named.captures_iter(product).map(|found| found.get(1).or(found.get(2)).unwrap().as_str());
        let absolute = |path: Module| {
            path.into_iter().fold(module.clone(), |mut whole, part| {
                match part.as_str() {
                    "crate" => whole.clear(),
                    "super" => drop(whole.pop()),
                    "self" => {}
                    _ => whole.push(part),
                }
                whole
            })
        };
        if LAYERS.contains(&module[0].as_str()) {
            imports.insert(module.clone(), trees.flat_map(paths_in).map(absolute).collect());
        }
    }
    imports
}

#[test]
fn imports_point_down_and_no_operation_uses_another() {
    let layer = |path: &Module| LAYERS.iter().position(|layer| *layer == path[0]);
    let mut wrong = Vec::new();
    for (module, paths) in imports() {
        // `simulated!` names the simulator, and only in test builds.
        for path in paths.iter().filter(|path| path[0] != "sim") {
            let is_other_operation = module[0] == "ops" && path[0] == "ops" && module.get(1) != path.get(1);
            if layer(path) < layer(&module) || is_other_operation {
                wrong.push(format!("{} uses {}", module.join("::"), path.join("::")));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// A file and its folder's `mod.rs` may name each other. A name that `mod.rs` re-exports counts as its file's.
#[test]
fn no_folder_has_a_circle_of_imports() {
    let imports = imports();
    let exporter = Regex::new(r"(?m)^pub(?:\(\w+\))? use ([^;]+);").unwrap();
    let home = |path: &Module| {
        let length = (1..=path.len()).rev().find(|length| imports.contains_key(&path[..*length]))?;
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(path[..length].join("/"));
        let text = std::fs::read_to_string(folder.join("mod.rs")).unwrap_or_default();
        let mut exports = exporter.captures_iter(&text).flat_map(|found| paths_in(&found[1]));
        let export = exports.find(|export| export.last() == path.get(length));
        let file = export.and_then(|export| export.into_iter().find(|part| part != "self"));
        Some(Module::from_iter(path[..length].iter().cloned().chain(file)))
    };
    let uses = BTreeMap::from_iter(imports.iter().map(|(module, paths)| {
        let is_related = |other: &Module| other.starts_with(module) || module.starts_with(other);
        (module, BTreeSet::from_iter(paths.iter().filter_map(home).filter(|other| !is_related(other))))
    }));
    assert!(uses.values().flatten().count() > 500, "the imports were not read");
    let mut circles = Vec::new();
    for module in imports.keys() {
        let (mut ways, mut seen) = (VecDeque::from([vec![module]]), BTreeSet::new());
        while let Some(way) = ways.pop_front() {
            for next in uses[way[way.len() - 1]].iter().filter(|next| *next >= module && seen.insert(*next)) {
                match next == module {
                    true => circles.push(Vec::from_iter(way.iter().map(|it| it.join("::"))).join(" -> ")),
                    false => ways.push_back([&way[..], &[next]].concat()),
                }
            }
        }
    }
    assert!(circles.is_empty(), "{circles:#?}");
}
