//! Large requests, and clients that are slow or silent.

use super::*;

#[test]
fn a_prompt_that_cannot_fit_is_refused_in_the_words_that_agents_look_for() {
    let folder = model(CHATML);
    let server = Server::new(&folder, "");
    for prompt in [json!("a".repeat(4096)), json!("a b ".repeat(1 << 20)), json!(vec![1; 4096])] {
        server.refuses("/completion", &json!({"prompt": prompt, "stream": true}), "exceeds the available context size");
    }
    let messages = vec![json!({"role": "user", "content": "a"}); 10_001];
    server.refuses(CHAT, &json!({"messages": messages}), "the limit is 10000");
}

#[test]
#[cfg(target_os = "linux")]
fn the_largest_bodies_fit_in_a_gibibyte_and_others_are_served_meanwhile() {
    let folder = model(CHATML);
    let server = Server::start(&mut command(folder.path(), "ulimit -d 1048576", "serve --model . --port 0"));
    let text = "a, b ".repeat((8 << 20) / 5 - 100);
    let mut wide_tool = json!({"type": "function", "function": {"name": "f"}});
    wide_tool["function"]["parameters"] = json!({"enum": vec![json!({"a": 0}); 250_000]});
    let bodies = [
        ("/tokenize", json!({"content": text, "with_pieces": true}), 200),
        ("/detokenize", json!({"tokens": vec![260; 1_000_000]}), 200),
        ("/detokenize", json!({"tokens": vec![0; 4_000_000]}), 400),
        ("/completion", json!({"prompt": "a", "logit_bias": {&text: 1}}), 400),
        ("/v1/completions", json!({"prompt": text}), 400),
        ("/apply-template", json!({"messages": [{"role": "user", "content": text}]}), 200),
        (CHAT, hello(json!({"tools": [wide_tool], "tool_choice": "none"})), 200),
        (CHAT, hello(json!({"chat_template_kwargs": {"a": vec![[[0]]; 1_000_000]}})), 400),
    ];
    std::thread::scope(|scope| {
        let server = &server;
        let clients = bodies.each_ref().map(|(route, body, status)| {
            scope.spawn(move || assert_eq!(server.post(route, body).status, *status, "{route}"))
        });
        while !clients.iter().all(|client| client.is_finished()) {
            assert_eq!(server.call("GET /health", "", "").status, 200);
            server.ask(CHAT, &hello(json!({})));
            std::thread::sleep(Duration::from_millis(200));
        }
    });
}

#[test]
#[cfg(unix)]
fn silent_connections_make_room_and_stalled_uploads_hold_no_place() {
    let folder = model(CHATML);
    let flags = "serve --model . --port 0 --parallel 1 --max-queue 0 --timeout 1000";
    let server = Server::start(&mut command(folder.path(), "ulimit -n 64", flags));
    let mut stalled = server.connect();
    stalled.write_all(b"POST /completion HTTP/1.0\r\nContent-Length: 100\r\n\r\n{").unwrap();
    let _silent = Vec::from_iter((0..100).map(|_| server.connect()));
    server.ask(CHAT, &hello(json!({})));

    let server = Server::new(&folder, "--timeout 1");
    let (mut silent, mut stalled) = (server.connect(), server.connect());
    stalled.write_all(b"POST /completion HTTP/1.0\r\nContent-Length: 100\r\n\r\n{").unwrap();
    assert_eq!(read_response(stalled).status, 408);
    silent.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_stream_has_its_headers_and_pings_before_its_first_token() {
    let folder = model(CHATML);
    let server = Server::new(&folder, "--parallel 1 --sse-ping-interval 1");
    // These keep the slot busy for minutes, unless they are dropped.
    let endless = json!({"prompt": "a", "ignore_eos": true, "stream": true, "cache_prompt": false}).to_string();
    let start = || {
        let mut lines = BufReader::new(server.send("POST /completion", "", &endless)).lines().map(Result::unwrap);
        assert!(lines.next().unwrap().contains("200 OK"));
        lines
    };
    let _ahead = Vec::from_iter((0..100).map(|_| start()));
    assert_eq!(start().find(|line| line == ":" || line.starts_with("data:")).unwrap(), ":");
}
