//! A program out of one of the runtime's images. The CRI cannot read an image, so this needs containerd's `ctr`.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    base::{simulated, task},
    host::{Host, Staging, process::Run},
};

impl Host {
    /// Puts the program into `dir`, under its own name.
    pub async fn program_of_image(
        &self,
        socket: &Path,
        image: &str,
        name: &'static str,
        staging: &Staging,
        dir: &Path,
    ) -> Result<PathBuf> {
        let file = format!("{name}.tar");
        let (archive, program) = (staging.path().join(&file), dir.join(name));
        simulated!(program_of_image(program));
        let mut ctr = self.command("ctr")?;
        ctr.arg("--address").arg(socket).args(["-n", "k8s.io", "images", "export"]);
        ctr.arg(staging.host_path()?.join(file)).arg(image).run(Duration::from_secs(300)).await?;
        task::blocking(move || {
            let found = extract(&archive, name, &program);
            fs::remove_file(archive)?;
            found?.then_some(program).with_context(|| format!("its image has no {name}"))
        })
        .await?
    }
}

/// Looks through each blob of an OCI archive, since only the layers are tar files.
fn extract(archive: &Path, name: &str, to: &Path) -> Result<bool> {
    for blob in tar::Archive::new(fs::File::open(archive)?).entries_with_seek()? {
        let mut blob = BufReader::new(blob?);
        let layer: Box<dyn Read> = match blob.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(blob)),
            [0x28, 0xb5, ..] => Box::new(zstd::Decoder::with_buffer(blob)?),
            _ => Box::new(blob),
        };
        for mut file in tar::Archive::new(layer).entries()?.map_while(Result::ok) {
            if file.header().entry_type().is_file() && file.path()?.ends_with(Path::new("bin").join(name)) {
                io::copy(&mut file, &mut fs::OpenOptions::new().write(true).create_new(true).mode(0o700).open(to)?)?;
                return Ok(true);
            }
        }
    }
    Ok(false)
}
