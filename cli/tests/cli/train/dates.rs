//! Chat templates that print the date.

use std::fs;

use serde_json::json;

use super::{Workspace, read_json};

#[test]
fn a_run_goes_on_with_the_date_on_which_it_began() {
    let workspace = Workspace::new();
    let template = "{{ strftime_now('%d %b %Y %H:%M') }}\
                    {% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}\
                    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    fs::write(workspace.path("dated.jinja"), template).unwrap();
    let row = json!({"messages": [{"role": "user", "content": "sky"}, {"role": "assistant", "content": "blue"}]});
    fs::write(workspace.path("chat.jsonl"), row.to_string()).unwrap();

    // These zones are 26 hours apart, and so never have the same date.
    let date_after = |zone: &str, flags: &str, output: &str| {
        let train = "train --model model --data chat.jsonl --chat-template-file dated.jinja";
        let done =
            workspace.command(&format!("{train} --output-dir {output} {flags}")).env("TZ", zone).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        read_json(&workspace.path(output).join("trainer_state.json"))["lanefuse"]["date"].clone()
    };
    let first = date_after("WEST+12", "--max-steps 1", "out");
    assert_eq!(date_after("EAST-14", "--max-steps 2 --resume-from-checkpoint", "out"), first);
    assert_ne!(date_after("EAST-14", "--max-steps 1", "other"), first);
}
