//! Prints a model's answer to a question as it is generated. Its thoughts go to standard error.
//!
//! `cargo run --release --example stream_reply -- MODEL QUESTION`

use std::error::Error;
use std::io::{self, Write};

use lanefuse::Device;
use lanefuse_engine::{ChatMessage, FinishReason, LanguageModel, Piece, ReplyOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, question] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a model and a question".into());
    };
    let mut model = LanguageModel::open(&Device::open("auto")?, name)?;

    let mut reply = model.chat(&[ChatMessage::user(question)], &ReplyOptions::new().max_tokens(1000))?;
    for piece in &mut reply {
        match piece? {
            Piece::Text(text) => print!("{text}"),
            Piece::Reasoning(text) => eprint!("{text}"),
            _ => {}
        }
        io::stdout().flush()?;
    }
    println!("{}", if reply.finish_reason() == Some(FinishReason::End) { "" } else { " [cut short]" });
    Ok(())
}
