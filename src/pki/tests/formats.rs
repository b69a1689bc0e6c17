use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use super::*;

const ENCRYPTION: &[u8] = b"
resources:
  - providers:
      - aesgcm: {keys: [{name: old, secret: AAAAAAAAAAAAAAAAAAAAAA==}]}
      - aescbc: {keys: [{name: key1, secret: AAAAAAAAAAAAAAAAAAAAAA==}]}
";

#[test]
fn sealed_data_is_a_nonce_and_then_aes_256_gcm() {
    // Test case 14 of the GCM specification.
    let known = hex::decode("cea7403d4d606b6e074ec5d3baf39d18d0d1c8a799996bf0265b98b5d48ab919").unwrap();
    assert_eq!(unseal(&[0; 32], &[vec![0; 12], known].concat()).unwrap(), [0; 16]);
    let sealed = seal(&[1; 32], b"ca.key").unwrap();
    assert_ne!(sealed, seal(&[1; 32], b"ca.key").unwrap());
    assert_eq!(unseal(&[1; 32], &sealed).unwrap(), b"ca.key");
    assert!(unseal(&[2; 32], &sealed).is_err() && unseal(&[1; 32], &sealed[..5]).is_err());
    assert!(seal(&[1; 5], b"").is_err());
}

#[test]
fn an_aesgcm_value_opens_only_under_its_own_etcd_key() {
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[0; 16]).unwrap());
    let mut body = b"k8s\0secret".to_vec();
    key.seal_in_place_append_tag(Nonce::assume_unique_for_key([7; 12]), Aad::from(b"/a"), &mut body).unwrap();
    let value = [&b"k8s:enc:aesgcm:v1:old:"[..], &[7; 12], &body].concat();
    assert_eq!(decrypt_stored(ENCRYPTION, b"/a", &value).unwrap().unwrap(), b"k8s\0secret");
    assert!(decrypt_stored(ENCRYPTION, b"/b", &value).is_err());
}

#[test]
fn values_that_cannot_be_opened_are_told_apart() {
    let open = |value: &[u8]| decrypt_stored(ENCRYPTION, b"/a", value).map_err(|error| error.to_string());
    assert_eq!(open(b"k8s\0plain"), Ok(Some(b"k8s\0plain".to_vec())));
    assert_eq!(open(b"k8s:enc:kms:v2:vault:x"), Ok(None));
    assert!(open(b"k8s:enc:secretbox:v1:key1:x").unwrap_err().contains("lacks the secretbox key"));
    assert!(open(b"k8s:enc:aescbc:v1:key2:x").unwrap_err().contains("lacks the aescbc key"));
    for length in 0..50 {
        let value = [b"k8s:enc:aescbc:v1:key1:".to_vec(), vec![9; length]].concat();
        assert!(open(&value).unwrap_err().contains("does not decrypt"));
    }
}

#[test]
fn a_secretbox_value_opens_unless_a_byte_is_changed() {
    // From the tests of golang.org/x/crypto/nacl/secretbox, which the API server uses.
    let sealed = "8442bc313f4626f1359e3b50122b6ce6fe66ddfe7d39d14e637eb4fd5b45beadab55198df6ab5368439792a23c87db70\
                  acb6156dc5ef957ac04f6276cf6093b84be77ff0849cc33e34b7254d5a8f65ad";
    let config = b"resources: [{providers: [{secretbox: {keys: [{name: k, secret: AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=}]}}]}]";
    let mut value = [&b"k8s:enc:secretbox:v1:k:"[..], &[2; 24], &hex::decode(sealed).unwrap()].concat();
    assert_eq!(decrypt_stored(config, b"/a", &value).unwrap().unwrap(), [3; 64]);
    assert!(decrypt_stored(config, b"/a", &value[..40]).is_err());
    value[70] ^= 1;
    assert!(decrypt_stored(config, b"/a", &value).is_err());
}
