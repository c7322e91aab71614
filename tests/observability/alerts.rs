use std::path::Path;
use std::process::Command;

#[test]
#[ignore = "needs promtool"]
fn the_alerts_fire_when_they_should_and_not_before() {
    let directory = Path::new(file!()).parent().unwrap();
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory);
    let mut promtool = Command::new("promtool");
    promtool.args(["test", "rules", "alerts_test.yml"]).current_dir(directory);
    let output = promtool.output().expect("promtool is not on PATH; scripts/test installs it");
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}
