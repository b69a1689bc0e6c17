//! What the build scripts of `etcd-client` and `k8s-cri` call. The crate that they name runs `protoc`, and this one
//! parses their files in Rust. It makes only clients.

use std::error::Error;

use tonic_build::{CodeGenBuilder, manual};

pub struct Builder;

pub fn configure() -> Builder {
    Builder
}

impl Builder {
    pub fn build_server(self, _: bool) -> Self {
        self
    }

    /// `k8s-cri` asks for serde, which the agent does not use on these types.
    pub fn type_attribute(self, _path: &str, _attribute: &str) -> Self {
        self
    }

    pub fn compile_protos(self, files: &[&str], folders: &[&str]) -> Result<(), Box<dyn Error>> {
        let descriptors = protox::compile(files, folders)?;
        Ok(prost_build::Config::new().service_generator(Box::new(Clients)).compile_fds(descriptors)?)
    }
}

struct Clients;

impl prost_build::ServiceGenerator for Clients {
    fn generate(&mut self, service: prost_build::Service, code: &mut String) {
        let mut methods = Vec::new();
        for call in &service.methods {
            let method = manual::Method::builder()
                .name(&call.name)
                .route_name(&call.proto_name)
                .input_type(format!("super::{}", call.input_type))
                .output_type(format!("super::{}", call.output_type))
                .codec_path("tonic_prost::ProstCodec");
            let method = if call.client_streaming { method.client_streaming() } else { method };
            let method = if call.server_streaming { method.server_streaming() } else { method };
            methods.push(method.build());
        }
        *code += &CodeGenBuilder::new()
            .emit_package(true)
            .generate_client(&Client { service, methods }, "super")
            .to_string();
    }
}

/// `manual::Service` has one name, and etcd's `KV` is `Kv` in Rust.
struct Client {
    service: prost_build::Service,
    methods: Vec<manual::Method>,
}

impl tonic_build::Service for Client {
    type Comment = String;
    type Method = manual::Method;

    fn name(&self) -> &str {
        &self.service.name
    }

    fn package(&self) -> &str {
        &self.service.package
    }

    fn identifier(&self) -> &str {
        &self.service.proto_name
    }

    fn methods(&self) -> &[manual::Method] {
        &self.methods
    }

    fn comment(&self) -> &[String] {
        &[]
    }
}
