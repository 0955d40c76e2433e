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
