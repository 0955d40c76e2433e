//! `--spec-type`, and the flags that go with it.

use super::*;

pub fn peak_bytes(server: &Server) -> u64 {
    let metrics = server.call("GET /metrics", "", "").text;
    metrics.lines().find_map(|line| line.strip_prefix("llamacpp:device_peak_bytes ")?.parse().ok()).unwrap()
}

#[test]
fn each_of_llama_servers_methods_with_ngrams_saves_passes_and_changes_no_reply() {
    let folder = model(CHATML);
    let request = json!({"prompt": "a".repeat(40), "n_predict": 40, "logit_bias": [[97, 100]]});
    let ask = |flags: &str| {
        let server = Server::new(&folder, flags);
        let (reply, slots) = (server.ask("/completion", &request), server.call("GET /slots", "", "").json());
        assert_eq!(reply["content"], "a".repeat(40), "{flags}");
        let accepted = reply["timings"]["draft_n_accepted"].as_u64().unwrap_or(0);
        assert_eq!(slots[0]["speculative"], accepted > 0, "{flags}");
        (accepted, server.log.clone())
    };
    assert_eq!([ask("").0, ask("--spec-type ngram-mod --spec-type none").0], [0, 0]);
    // 39 tokens follow the first, in passes of 16, 16 and 7 rows, or else of 3 each.
    assert_eq!([ask("--spec-default").0, ask("--spec-type ngram-simple --draft-max 2").0], [36, 26]);
    let (accepted, log) =
        ask("--spec-type ngram-map-k,ngram-map-k4v,ngram-cache,draft-simple --spec-ngram-mod-n-max 8");
    assert_eq!(accepted, 36);
    for part in ["the same method", "draft-simple has no effect", "--spec-ngram-mod-n-max has no effect"] {
        assert!(log.contains(part), "{log}");
    }
    for (flags, part) in
        [("--spec-type draft-eagle3", "are not supported"), ("--spec-type ngram-mod --draft-max 257", "at most 256")]
    {
        refused(&mut command(folder.path(), "", &format!("generate --model . --prompt a {flags}")), &[part]);
    }
}

#[test]
fn the_plan_has_room_for_every_slots_draft_tokens() {
    let folder = model(CHATML);
    let flags = "-c 1024 -np 4 -ub 4";
    let planned = |more: &str| {
        let output = command(folder.path(), "", &format!("fit --model . --json {flags} {more}")).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["total_bytes"].as_u64().unwrap()
    };
    let bytes = planned("--spec-type ngram-simple");
    assert!(bytes > planned(""));
    let server = Server::new(&folder, &format!("{flags} --spec-type ngram-simple"));
    let request = json!({"prompt": "a".repeat(40), "n_predict": 200, "logit_bias": [[97, 100]]}).to_string();
    for stream in [(); 4].map(|()| server.send("POST /completion", "", &request)) {
        assert!(read_response(stream).json()["timings"]["draft_n_accepted"].as_u64() > Some(150));
    }
    let peak = peak_bytes(&server);
    assert!(peak <= bytes, "{peak} against {bytes}");
}
