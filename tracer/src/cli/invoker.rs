//! The user who ran `sudo gputrace`. The command runs as them, and the files are theirs.

use crate::capture::Rights;
use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid, User};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

pub struct Invoker {
    pub rights: Rights,
    pub account: Option<User>,
}

impl Invoker {
    pub fn under_sudo() -> Option<Self> {
        let id = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let uid = id("SUDO_UID").filter(|uid| *uid != 0 && unistd::geteuid().is_root())?;
        let account = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let gid =
            id("SUDO_GID").or(account.as_ref().map(|account| account.gid.as_raw())).unwrap_or(uid);
        let listed = account.as_ref().and_then(|it| {
            unistd::getgrouplist(&CString::new(&*it.name).ok()?, Gid::from_raw(gid)).ok()
        });
        let groups =
            listed.map_or(vec![gid], |groups| groups.iter().map(|group| group.as_raw()).collect());
        Some(Self { rights: Rights { uid, gid, groups }, account })
    }
}

/// A file that has been opened but not yet changed, so that a failure to start costs nothing.
pub struct ReservedFile {
    path: PathBuf,
    file: Option<File>,
    created: bool,
}

impl ReservedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let open = |flags| match File::options().write(true).custom_flags(flags).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok((File::create_new(path)?, true))
            }
            opened => opened.map(|file| (file, false)),
        };
        let opened = match Invoker::under_sudo() {
            None => open(0),
            Some(Invoker { rights, .. }) => rights.exercise(|| open(0)).or_else(|error| {
                if error.kind() != ErrorKind::PermissionDenied {
                    return Err(error);
                }
                // Somewhere only root may write. A link there could have been planted for root to follow.
                let (file, created) = open(libc::O_NOFOLLOW)?;
                if created {
                    fchown(&file, Some(rights.uid), Some(rights.gid))?;
                }
                Ok((file, created))
            }),
        };
        let (file, created) = opened.with_context(|| {
            format!("cannot write {}; choose another path for -o", path.display())
        })?;
        Ok(Self { path: path.into(), file: Some(file), created })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Empties the file and keeps it.
    pub fn commit(mut self) -> io::Result<File> {
        let file = self.file.take().expect("only this method takes it");
        if file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        Ok(file)
    }
}

impl Drop for ReservedFile {
    fn drop(&mut self) {
        if self.created && self.file.is_some() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
