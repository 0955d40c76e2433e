//! The flags that say what becomes of the base model's weights in a LoRA run.

use clap::Args;
use lanefuse_engine::train::BaseType;

use super::step_flags::one_of;

#[derive(Args)]
pub struct BaseFlags {
    /// Quantise the base model as it is loaded (QLoRA), with the quantiser of `export --type`
    #[arg(long, value_name = "TYPE", overrides_with = "load_in_4bit", help_heading = "LoRA")]
    #[arg(value_parser = one_of::<BaseType>(&["q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_nl"]))]
    quantize_base: Option<BaseType>,
    /// The same as --quantize-base q4_k_m
    #[arg(long, help_heading = "LoRA")]
    load_in_4bit: bool,
    /// Train these in full, and save them with the adapter: embed_tokens, lm_head or both
    #[arg(long, value_name = "MODULES", value_delimiter = ',', num_args = 1.., help_heading = "LoRA")]
    modules_to_save: Vec<String>,
}

impl BaseFlags {
    pub fn quantize_base(&self) -> Option<BaseType> {
        self.quantize_base.or(self.load_in_4bit.then_some(BaseType::Q4KM))
    }

    /// In one order, so that a resumed run may list them in another.
    pub fn modules_to_save(&self) -> Vec<String> {
        let mut modules = self.modules_to_save.clone();
        modules.sort_unstable();
        modules.dedup();
        modules
    }
}
