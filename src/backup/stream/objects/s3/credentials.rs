//! The credentials for S3, from the same sources as restic's and in the same order.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use http::Method;
use object_store::{
    StaticCredentialProvider,
    aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{
    address::FIRST_REGION,
    request::{Client, Signer},
};
use crate::{backup::environment::Environment, base::secrets};

const ASSUMED_ROLE: &str = "RESTIC_AWS_ASSUME_ROLE_ARN";

/// Whether restic writes the segments. These credentials can expire or change, and restic gets them anew on each run.
/// They are still good for reading a stream that was written directly.
pub fn is_left_to_restic(environment: &Environment) -> bool {
    let has = |names: &[&str]| environment.text(names).is_some();
    let has_file = has(&["AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "MINIO_SHARED_CREDENTIALS_FILE"])
        || [aws_file(environment), minio_file(environment)].iter().any(|file| file.exists());
    let needs_file_or_service = has_file || has_unknown_service(environment);
    has(&[ASSUMED_ROLE, "RESTIC_TLS_CLIENT_CERT"]) || (from_variables(environment).is_none() && needs_file_or_service)
}

/// The S3 library knows this service only with a token in a file, and would ask the machine's instead.
fn has_unknown_service(environment: &Environment) -> bool {
    environment.text(&["AWS_CONTAINER_CREDENTIALS_FULL_URI"]).is_some()
        && environment.text(&["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]).is_none()
}

pub async fn find(environment: &Environment, client: &Client) -> Result<AwsCredentialProvider> {
    let own = match from_variables(environment).or_else(|| from_files(environment)) {
        Some(credential) => fixed(credential),
        None => of_machine_or_pod(environment, client)?,
    };
    if environment.text(&[ASSUMED_ROLE]).is_none() {
        return Ok(own);
    }
    assume_role(environment, client, own).await.map(fixed).context("cannot assume the role")
}

fn fixed(credential: AwsCredential) -> AwsCredentialProvider {
    credential.token.iter().chain([&credential.secret_key]).for_each(|secret| secrets::remember(secret));
    Arc::new(StaticCredentialProvider::new(credential))
}

fn from_variables(environment: &Environment) -> Option<AwsCredential> {
    let pair = |ids: &[&str], secrets: &[&str], token: Option<String>| {
        Some(AwsCredential { key_id: environment.text(ids)?, secret_key: environment.text(secrets)?, token })
    };
    let token = environment.text(&["AWS_SESSION_TOKEN"]);
    pair(&["AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY"], &["AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY"], token)
        .or_else(|| pair(&["MINIO_ROOT_USER"], &["MINIO_ROOT_PASSWORD"], None))
        .or_else(|| pair(&["MINIO_ACCESS_KEY"], &["MINIO_SECRET_KEY"], None))
}

fn file(environment: &Environment, variable: &str, in_home: &str) -> PathBuf {
    // A service has no HOME.
    let home = environment.text(&["HOME"]).unwrap_or("/root".into());
    environment.text(&[variable]).map_or_else(|| PathBuf::from(home).join(in_home), PathBuf::from)
}

fn aws_file(environment: &Environment) -> PathBuf {
    file(environment, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")
}

fn minio_file(environment: &Environment) -> PathBuf {
    file(environment, "MINIO_SHARED_CREDENTIALS_FILE", ".mc/config.json")
}

fn from_files(environment: &Environment) -> Option<AwsCredential> {
    let profile = environment.text(&["AWS_PROFILE"]).unwrap_or("default".into());
    let alias = environment.text(&["MINIO_ALIAS"]).unwrap_or("s3".into());
    let of_aws = fs::read_to_string(aws_file(environment)).ok().and_then(|text| of_profile(&text, &profile));
    of_aws.or_else(|| of_alias(&fs::read_to_string(minio_file(environment)).ok()?, &alias))
}

fn of_profile(ini: &str, profile: &str) -> Option<AwsCredential> {
    let lines = ini.lines().map(str::trim).skip_while(|line| *line != format!("[{profile}]")).skip(1);
    let pairs = Vec::from_iter(lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('=')));
    let value = |name| Some(pairs.iter().find(|(key, _)| key.trim() == name)?.1.trim().trim_matches('"').to_owned());
    let token = value("aws_session_token");
    Some(AwsCredential { key_id: value("aws_access_key_id")?, secret_key: value("aws_secret_access_key")?, token })
}

fn of_alias(json: &str, alias: &str) -> Option<AwsCredential> {
    let config: Value = serde_json::from_str(json).ok()?;
    let entry = config["aliases"].get(alias).or(config["hosts"].get(alias))?;
    let value = |name: &str| entry[name].as_str().map(String::from);
    Some(AwsCredential { key_id: value("accessKey")?, secret_key: value("secretKey")?, token: None })
}

fn token_service(region: Option<&str>) -> String {
    match region {
        Some(region) if region.starts_with("cn-") => format!("https://sts.{region}.amazonaws.com.cn"),
        Some(region) => format!("https://sts.{region}.amazonaws.com"),
        None => "https://sts.amazonaws.com".into(),
    }
}

/// The library fetches and renews these. It gives them out only as part of a client for some bucket.
fn of_machine_or_pod(environment: &Environment, client: &Client) -> Result<AwsCredentialProvider> {
    ensure!(
        !has_unknown_service(environment) && environment.text(&["AWS_PROFILE"]).is_none(),
        "no credentials found that the agent can use without restic; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    );
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name("any")
        .with_http_connector(client.clone())
        .with_imdsv1_fallback()
        .with_config(AmazonS3ConfigKey::StsEndpoint, token_service(environment.text(&["AWS_REGION"]).as_deref()));
    let of_role =
        |name: &&String| ["AWS_ROLE_", "AWS_WEB_IDENTITY_", "AWS_CONTAINER_"].iter().any(|it| name.starts_with(it));
    for name in environment.variables.keys().filter(of_role) {
        if let (Ok(key), Some(value)) = (name.to_lowercase().parse(), environment.text(&[name])) {
            builder = builder.with_config(key, value);
        }
    }
    Ok(builder.build()?.credentials().clone())
}

/// The result is good for an hour.
async fn assume_role(environment: &Environment, client: &Client, own: AwsCredentialProvider) -> Result<AwsCredential> {
    let setting = |name: &str| environment.text(&[&format!("RESTIC_AWS_ASSUME_ROLE_{name}")]);
    let region = setting("REGION").or_else(|| environment.text(&["AWS_DEFAULT_REGION"]));
    let url = setting("STS_ENDPOINT").unwrap_or_else(|| token_service(region.as_deref()));
    let mut form = String::from("Action=AssumeRole&Version=2011-06-15");
    for (field, value) in [
        ("RoleArn", setting("ARN")),
        ("RoleSessionName", setting("SESSION_NAME").or(Some("controlplane-agent".into()))),
        ("ExternalId", setting("EXTERNAL_ID")),
        ("Policy", setting("POLICY")),
    ] {
        form.extend(value.map(|value| format!("&{field}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC))));
    }
    let region = region.unwrap_or(FIRST_REGION.into());
    let signer = Signer { client: client.clone(), credentials: own, service: "sts", region };
    let answer = signer.send(Method::POST, &url, form.into()).await?.successful()?;
    let value = |name| answer.element(name).with_context(|| format!("the answer of {url} has no {name}"));
    let token = Some(value("SessionToken")?);
    Ok(AwsCredential { key_id: value("AccessKeyId")?, secret_key: value("SecretAccessKey")?, token })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(variables: &str) -> Environment {
        let pairs = variables.split_whitespace().chain(["HOME=/nonexistent"]).filter_map(|pair| pair.split_once('='));
        let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Environment { variables, location: String::new(), folder: None }
    }

    #[test]
    fn a_key_is_used_only_with_its_own_secret_and_token() {
        for (variables, expected) in [
            ("AWS_ACCESS_KEY=a AWS_SECRET_KEY=b AWS_SESSION_TOKEN=c MINIO_ROOT_USER=d MINIO_ROOT_PASSWORD=e", "a b c"),
            ("AWS_ACCESS_KEY_ID=a AWS_SESSION_TOKEN=c MINIO_ROOT_USER=d MINIO_ROOT_PASSWORD=e", "d e "),
            ("MINIO_ROOT_USER=d MINIO_ACCESS_KEY=f MINIO_SECRET_KEY=g", "f g "),
        ] {
            let found = from_variables(&environment(variables)).unwrap();
            assert_eq!([found.key_id, found.secret_key, found.token.unwrap_or_default()].join(" "), expected);
        }
    }

    #[test]
    fn restic_writes_with_the_credentials_that_the_agent_cannot_renew() {
        for (variables, is_left) in [
            ("", false),
            ("AWS_PROFILE=p", true),
            ("AWS_PROFILE=p AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b", false),
            ("RESTIC_AWS_ASSUME_ROLE_ARN=r AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b", true),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI=u", true),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI=u AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=f", false),
        ] {
            assert_eq!(is_left_to_restic(&environment(variables)), is_left, "{variables}");
        }
    }
}
