//! The part of a report that states the model, the data and the settings.

use maud::{Markup, html};

use crate::lab::Outcome;
use crate::lab::run::setup::heading;

/// If the runs have more values of a fact than this, the rest are only counted.
const MOST_VALUES: usize = 6;

/// A fact, with each value that some run has for it.
struct Fact<'a> {
    name: &'a str,
    values: Vec<&'a str>,
}

/// Collects the facts that go under a heading, but for those that no run has a value for.
fn facts<'a>(runs: &[&'a Outcome], under: &str) -> Vec<Fact<'a>> {
    let mut facts = Vec::<Fact>::new();
    let all = runs.iter().flat_map(|run| run.setup.facts());
    for (name, value) in all.filter(|(name, _)| heading(name).is_some_and(|x| x.0 == under)) {
        match facts.iter_mut().find(|fact| fact.name == name) {
            Some(fact) if fact.values.contains(&value) => {}
            Some(fact) => fact.values.push(value),
            None => facts.push(Fact { name, values: vec![value] }),
        }
    }
    facts.retain(|fact| fact.values != ["none"]);
    facts.sort_by_key(|fact| heading(fact.name));
    facts
}

/// Lists the facts of some runs. One in which they differ has all of its values, each marked.
pub fn section(runs: &[&Outcome]) -> Markup {
    html! {
        h2 { "Model, data and settings" }
        dl.setup {
            @for under in ["Model", "Data", "Settings"] {
                @let facts = facts(runs, under);
                dt { (under) }
                dd {
                    @if facts.is_empty() { span.note { "Not stated. A script can add this with Run::describe." } }
                    @for Fact { name, values } in facts {
                        span.fact {
                            span.name { (name) }
                            @for value in values.iter().take(MOST_VALUES) {
                                " " span.varies[values.len() > 1] { (value) }
                            }
                            @if values.len() > MOST_VALUES { " and " (values.len() - MOST_VALUES) " more" }
                        }
                        " "
                    }
                }
            }
        }
    }
}
