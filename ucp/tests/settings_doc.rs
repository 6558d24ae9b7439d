//! The documentation's table of settings is the library's own.

#[test]
fn the_docs_list_every_setting() {
    let context = ferrolane::Context::builder().ignore_environment().build().unwrap();
    let mut table = String::from("| Setting | Default | Meaning |\n|---|---|---|\n");
    for setting in context.settings() {
        let default = match setting.default {
            "" => "none".into(),
            default => format!("`{default}`"),
        };
        table += &format!("| `{}` | {default} | {} |\n", setting.name, setting.help);
    }
    let page = include_str!("../../docs/settings.md");
    assert!(
        page.contains(&format!("{table}\n")),
        "docs/settings.md must hold this table:\n{table}"
    );
}
