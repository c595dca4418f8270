//! Help, completions, and streams that close.

use std::process::Stdio;

use super::*;

fn printed(output: Output) -> String {
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_example_in_the_help_runs() {
    let place = Place::new();
    place.write("input.txt", TEXT.repeat(40) + "Once");
    let mut count = 0;
    for subcommand in [
        "", "train", "generate", "eval", "quantize", "compare", "sweep", "report", "plan",
        "profile", "diagnose", "bench", "check", "export",
    ] {
        let help = printed(place.run(&format!("{subcommand} --help")).1);
        for line in help.lines().filter_map(|line| line.strip_prefix("  halfstep ")) {
            // Later flags win, and make each one small.
            let smaller = match line.split(' ').next().unwrap() {
                "train" if line.contains("--from") => "--steps 1 --sample 0",
                "train" | "compare" | "sweep" | "plan" | "profile" | "diagnose" => MICRO,
                "bench" | "check" => "--help",
                _ => "",
            };
            place.run(&format!("{line} {smaller} --device cpu"));
            count += 1;
        }
    }
    assert_eq!(count, 17);
}

#[test]
fn it_gives_its_version_and_completions_that_bash_loads() {
    let place = Place::new();
    assert_eq!(
        printed(place.run("--version").1).trim(),
        concat!("halfstep ", env!("CARGO_PKG_VERSION"))
    );
    place.write("script", place.run("completions bash").1.stdout);
    let complete = "source ./script; COMP_WORDS=(halfstep train --prec); COMP_CWORD=2; _halfstep halfstep --prec train; echo $COMPREPLY";
    let output =
        Command::new("bash").args(["-c", complete]).current_dir(&place.0).output().unwrap();
    assert_eq!(printed(output).trim(), "--precision");
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let (place, micro) = (Place::new(), format!("{MICRO} --data text.txt --device cpu"));
    for line in [
        &format!("train {micro} --sample 20 --out run"),
        &format!("compare {micro}"),
        "generate --from run/model --prompt the --device cpu",
        "eval --from run/model --data text.txt --device cpu",
        "quantize --from run/model --bits 8 --out packed --device cpu",
        "check --only norm --device cpu",
        "doctor",
        "completions zsh",
        "--help",
    ] {
        let closed = || Stdio::from(std::io::pipe().unwrap().1);
        let mut command = Command::new(program());
        command.args(line.split(' ')).current_dir(&place.0).stdout(closed()).stderr(closed());
        assert_eq!(command.status().unwrap().code(), Some(0), "{line}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_is_lost_to_a_full_disk_is_an_error() {
    let mut command = Command::new(program());
    command.args(["completions", "bash"]).stdout(std::fs::File::create("/dev/full").unwrap());
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot print"));
}
