//! Reads the source, and checks which way its imports run.
//!
//! Tests and the simulation may reach anywhere, so they are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// From the top. A module may import from the floors below its own, and from no other.
const FLOORS: &[&[&str]] = &[
    &["cli", "internal", "testing"],
    &["launcher"],
    &["output"],
    &["hosts"],
    &["environment"],
    &["runtime", "relay", "tcpstore"],
    &["server"],
    &["front", "agent"],
    &["storage"],
    &["state"],
    &["status", "settings"],
    &["protocol"],
    &["transport"],
    &["sys"],
    &["cluster"],
    &["budget", "clock", "limits", "logging", "traceback"],
    &["text"],
    &["error"],
];

/// An error names the tasks that it blames and escapes its message, and their parsers return errors.
const EXCEPTIONS: &[(&str, &str)] = &[("error", "cluster::task"), ("error", "text")];

/// A path from the crate's root, such as `["state", "store", "Store"]`.
type Item = Vec<String>;

/// What the source says, for each file by its module's path.
#[derive(Default)]
struct Source {
    /// Every item of this crate that the file names, in a `use` or in its code.
    imports: BTreeMap<Item, BTreeSet<Item>>,
    /// Where each name that the crate root re-exports comes from.
    exports: BTreeMap<Item, Item>,
}

impl Source {
    fn read() -> Source {
        let mut source = Source::default();
        source.read_module(Vec::new());
        source
    }

    fn read_module(&mut self, module: Item) {
        let base = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("src")
            .join(module.join("/"));
        let places = [
            base.join("lib.rs"),
            base.join("mod.rs"),
            base.with_extension("rs"),
        ];
        let place = places.iter().find(|place| place.is_file());
        let text = fs::read_to_string(place.expect("every module has a file")).unwrap();

        let mut reader = Reader {
            source: self,
            module: module.clone(),
            children: Vec::new(),
            paths: Vec::new(),
        };
        reader.visit_file(&syn::parse_file(&text).unwrap());
        let Reader {
            children, paths, ..
        } = reader;
        let imports = paths
            .iter()
            .filter_map(|path| absolute(&module, &children, path));
        self.imports.insert(module.clone(), imports.collect());
        for child in children {
            self.read_module([module.clone(), vec![child]].concat());
        }
    }

    /// The file that an item is imported from, with the crate root's re-exports followed.
    fn file_of(&self, item: &Item) -> Item {
        let mut file = self.exports.get(&item[..1]).unwrap_or(item).clone();
        while !self.imports.contains_key(&file) {
            file.pop();
        }
        file
    }

    /// Each file with each other file that it imports from.
    fn edges(&self) -> BTreeSet<(Item, Item)> {
        let mut edges = BTreeSet::new();
        for (file, items) in &self.imports {
            for item in items {
                assert_ne!(
                    item,
                    &["*"],
                    "{file:?} imports all of the crate root, and so hides what it uses"
                );
                let target = self.file_of(item);
                if !file.is_empty() && !target.is_empty() && target != *file {
                    edges.insert((file.clone(), target));
                }
            }
        }
        edges
    }
}

/// `None` for a path into another crate, or one that starts from a name already imported.
fn absolute(module: &Item, children: &[String], path: &[String]) -> Option<Item> {
    let mut item = module.clone();
    match path.first()?.as_str() {
        "crate" => item.clear(),
        "self" | "super" if path.len() > 1 => {}
        _ if path.len() > 1 && children.contains(&path[0]) => {}
        _ => return None,
    }
    for segment in path {
        match segment.as_str() {
            "crate" | "self" => {}
            "super" => drop(item.pop()),
            _ => item.push(segment.clone()),
        }
    }
    (!item.is_empty()).then_some(item)
}

struct Reader<'a> {
    source: &'a mut Source,
    module: Item,
    children: Vec<String>,
    /// As they are written.
    paths: Vec<Vec<String>>,
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let list = attribute.meta.require_list();
        list.is_ok_and(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
    })
}

fn flatten(tree: &syn::UseTree, mut prefix: Vec<String>) -> Vec<Vec<String>> {
    match tree {
        syn::UseTree::Path(path) => {
            prefix.push(path.ident.to_string());
            return flatten(&path.tree, prefix);
        }
        syn::UseTree::Group(group) => {
            let branches = group.items.iter().map(|tree| flatten(tree, prefix.clone()));
            return branches.flatten().collect();
        }
        syn::UseTree::Name(name) => prefix.push(name.ident.to_string()),
        syn::UseTree::Rename(rename) => prefix.push(rename.ident.to_string()),
        syn::UseTree::Glob(_) => prefix.push("*".to_owned()),
    }
    vec![prefix]
}

impl Visit<'_> for Reader<'_> {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if is_for_tests(&item.attrs) {
            return;
        }
        if item.content.is_some() {
            return visit::visit_item_mod(self, item);
        }
        self.children.push(item.ident.to_string());
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if is_for_tests(&item.attrs) {
            return;
        }
        for path in flatten(&item.tree, Vec::new()) {
            if self.module.is_empty() && matches!(item.vis, syn::Visibility::Public(_)) {
                let name = path[path.len() - 1..].to_vec();
                self.source.exports.insert(name, path.clone());
            }
            self.paths.push(path);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path
            .segments
            .iter()
            .map(|segment| segment.ident.to_string());
        self.paths.push(segments.collect());
        visit::visit_path(self, path);
    }

    /// Most macros here take expressions, as `format!` does.
    fn visit_macro(&mut self, call: &syn::Macro) {
        visit::visit_macro(self, call);
        let arguments = syn::punctuated::Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated;
        for argument in call.parse_body_with(arguments).unwrap_or_default() {
            self.visit_expr(&argument);
        }
    }
}

fn floor_of(module: &str) -> usize {
    let floor = FLOORS.iter().position(|floor| floor.contains(&module));
    floor.unwrap_or_else(|| panic!("give the module {module} a place in FLOORS"))
}

#[test]
fn imports_run_downward() {
    let edges = Source::read().edges();
    assert!(
        edges
            .iter()
            .any(|(from, to)| from[0] == "server" && to[0] == "state")
    );
    let mut faults = Vec::new();
    for (from, to) in edges {
        let is_downward = from[0] == to[0] || floor_of(&from[0]) < floor_of(&to[0]);
        let (from, to) = (from.join("::"), to.join("::"));
        if !is_downward && !EXCEPTIONS.contains(&(&from, &to)) {
            faults.push(format!("{from} imports {to}"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_rules_have_no_circle_of_imports() {
    let mut edges = Source::read().edges();
    edges.retain(|(from, to)| from[0] == "state" && to[0] == "state");
    assert!(!edges.is_empty());
    // An import on a circle has an import before it and one after it. Drop the others until none is left.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|(_, earlier)| earlier == from)
                && before.iter().any(|(later, _)| later == to)
        });
        if edges == before {
            break;
        }
    }
    let lines = edges
        .iter()
        .map(|(from, to)| format!("{} imports {}", from.join("::"), to.join("::")));
    assert!(edges.is_empty(), "{:#?}", Vec::from_iter(lines));
}
