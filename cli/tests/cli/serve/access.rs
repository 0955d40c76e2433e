//! Keys, and web pages.

use super::*;

#[test]
fn keys_come_from_flags_files_and_the_environment_and_comments_are_none() {
    let folder = model(CHATML);
    std::fs::write(folder.path().join("keys"), "# old\r\nfirst\r\n\r\n").unwrap();
    std::fs::write(folder.path().join("more"), "second").unwrap();
    let mut command = command(folder.path(), "", "serve --model . --port 0 --api-key-file more");
    let server = Server::start(command.env("LLAMA_ARG_API_KEY_FILE", "keys").env("LLAMA_API_KEY", "third"));
    let status = |key| server.call("GET /props", &format!("Authorization: Bearer {key}\r\n"), "").status;
    assert_eq!(["first", "second", "third", "# old", ""].map(status), [200, 200, 200, 401, 401]);

    std::fs::write(folder.path().join("keys"), "# old\n").unwrap();
    refused(&mut command, &["keys holds no key"]);
}

#[test]
fn only_local_and_listed_web_pages_may_send_requests() {
    let folder = model(CHATML);
    let server = Server::new(&folder, "--cors-origins https://chat.example/");
    let post = |origin: &str| {
        server.call("POST /tokenize", &format!("Origin: {origin}\r\nContent-Type: text/plain\r\n"), "{}")
    };
    for origin in
        ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:80", "https://chat.example", "vscode-webview://a"]
    {
        assert_eq!(post(origin).status, 200, "{origin}");
    }
    for origin in
        ["http://other.example", "http://localhost.other.example", "http://chat.example", "http://192.0.2.1", "null"]
    {
        let response = post(origin);
        assert!(response.status == 403 && response.text.contains("--cors-origins"), "{origin}");
    }
    let question = "Origin: https://chat.example\r\nAccess-Control-Request-Method: POST\r\n";
    for response in [server.call("OPTIONS /completion", question, ""), post("https://chat.example")] {
        assert!(response.status == 200 && response.head.contains("access-control-allow-origin: https://chat.example"));
    }
}

#[test]
fn a_page_from_a_forwarded_address_may_send_requests_but_not_one_from_a_name() {
    let folder = model(CHATML);
    let server = Server::new(&folder, "");
    for (page, host, status) in [
        ("203.0.113.1:80", "203.0.113.1:80", 200),
        ("[2001:db8::1]", "[2001:db8::1]", 200),
        ("203.0.113.1:81", "203.0.113.1:80", 403),
        ("203.0.113.2", "203.0.113.1", 403),
        ("rebound.example", "rebound.example", 403),
        ("203.0.113.1.example", "203.0.113.1.example", 403),
    ] {
        let response = server.call("POST /tokenize", &format!("Origin: http://{page}\r\nHost: {host}\r\n"), "{}");
        assert_eq!(response.status, status, "{page}");
    }
}

#[test]
fn the_chat_page_needs_no_key_and_the_last_of_its_flags_counts() {
    let folder = model(CHATML);
    for (variable, flags, status) in [
        ("UI=1", "", 200),
        ("UI=1", "--no-webui", 404),
        ("UI=1", "--webui --no-ui", 404),
        ("WEBUI=0", "", 404),
        ("NO_WEBUI=1", "", 404),
        ("UI=0", "--ui", 200),
    ] {
        let (name, value) = variable.split_once('=').unwrap();
        let mut command = command(folder.path(), "", &format!("serve --model . --port 0 --api-key secret {flags}"));
        let page = Server::start(command.env(format!("LLAMA_ARG_{name}"), value)).call("GET /", "", "");
        assert_eq!(page.status, status, "{variable} {flags}");
        assert_eq!(page.head.contains("content-security-policy: default-src 'none'"), status == 200);
    }
}
