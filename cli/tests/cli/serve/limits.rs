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

/// With so many calls, whose arguments each hold so many `pairs` of lists.
fn history_of_calls(calls: usize, pairs: usize) -> Value {
    let call = json!({"function": {"name": "f", "arguments": format!(r#"{{"a":[{}0]}}"#, "[[0]],".repeat(pairs))}});
    json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": vec![call; calls]}]})
}

#[test]
fn json_inside_strings_counts_against_the_limits_of_the_body() {
    let folder = model(CHATML);
    let server = Server::new(&folder, "");
    server.ask("/apply-template", &history_of_calls(1, 2000));
    server.refuses("/apply-template", &history_of_calls(70, 2000), "lists and objects; the limits are");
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
        (CHAT, history_of_calls(1, 1_390_000), 400),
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

/// Far less than the timeouts of the servers that it is used with.
#[track_caller]
fn assert_served_soon(server: &Server, route: &str, body: &Value) {
    let stream = server.send(&format!("POST {route}"), "", &body.to_string());
    stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    assert_eq!(read_response(stream).status, 200);
}

fn stall(server: &Server, count: usize, start: &str) -> Vec<TcpStream> {
    let open = |_| {
        let mut stream = server.connect();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    (0..count).map(open).collect()
}

/// The response on whichever of `streams` has one first.
fn first_response(streams: &[TcpStream]) -> Response {
    let has_response = |stream: &&TcpStream| {
        stream.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        stream.peek(&mut [0]).is_ok()
    };
    let stream = streams.iter().cycle().take(10_000).find(has_response).expect("there is no response");
    stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
    read_response(stream.try_clone().unwrap())
}

const UPLOAD: &str = "POST /tokenize HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n{";

#[test]
#[cfg(unix)]
fn connections_that_stall_anywhere_in_a_request_make_room() {
    let folder = model(CHATML);
    let second_head = format!("GET /health HTTP/1.1\r\n\r\n{}", &UPLOAD[..30]);
    for start in [&UPLOAD[..30], &second_head, UPLOAD] {
        let server = Server::start(&mut command(folder.path(), "ulimit -n 64", "serve -m . --port 0 --timeout 1000"));
        let _stalled = stall(&server, 100, start);
        assert_served_soon(&server, CHAT, &hello(json!({})));
    }
}

#[test]
fn large_uploads_that_stall_make_room() {
    let folder = model(CHATML);
    for (count, bytes) in [(140, 70_000), (17, 1_060_000)] {
        let server = Server::new(&folder, "--timeout 1000");
        let stalled = stall(&server, count, &format!("{UPLOAD}{}", " ".repeat(bytes)));
        assert_served_soon(&server, "/tokenize", &json!({"content": "a", "padding": " ".repeat(bytes + 50_000)}));
        // Which uploads got the places, and so are ended, depends on the order in which the server read them.
        assert_eq!(first_response(&stalled).status, 408);
    }
}

#[test]
fn light_requests_do_not_wait_for_heavy_ones() {
    let folder = model(
        "{% for a in messages %}{% for b in messages %}{{ b.content.strip()[1:] }}{% endfor %}{% endfor %}\
         {{ messages[0].content }}",
    );
    let server = Server::new(&folder, "");
    let heavy = json!({"messages": vec![json!({"role": "user", "content": "a"}); 9_999]}).to_string();
    let _heavy = Vec::from_iter((0..12).map(|_| server.send("POST /apply-template", "", &heavy)));
    std::thread::sleep(Duration::from_millis(500));
    for padding in [0, 400_000] {
        assert_served_soon(&server, CHAT, &hello(json!({"padding": " ".repeat(padding)})));
    }
}
