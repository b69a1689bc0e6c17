//! Base64 in the files that Kubernetes reads.

use base64::{
    DecodeError, Engine, alphabet,
    engine::{GeneralPurpose, GeneralPurposeConfig},
};

const AS_IN_GO: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true));

/// Takes all that Go takes: a value over several lines, and one whose unused last bits are set.
pub fn decode_base64(text: &str) -> Result<Vec<u8>, DecodeError> {
    AS_IN_GO.decode(String::from_iter(text.split_whitespace()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_api_server_takes_is_decoded() {
        for text in ["a2V5cw==", "a2V5cx==", "a2V5\r\ncw==\n"] {
            assert_eq!(decode_base64(text).unwrap(), b"keys", "{text}");
        }
        assert!(decode_base64("a2V5c!==").is_err());
    }
}
