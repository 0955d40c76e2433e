//! Fine-tunes and runs language models.
