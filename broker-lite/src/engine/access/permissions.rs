//! The permissions of a user in one vhost, and the checks against them.

use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};
use leveret_wire::Text;

use super::topics::TopicGrants;
use crate::model::{
    error::{Refusal, Resource},
    user::Permissions,
};

/// The discriminant is an index into the `patterns` of [`CompiledPermissions`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum PermissionKind {
    Configure,
    Write,
    Read,
}

/// A compiled permission pattern. `.*` and the empty pattern need no regular expression.
#[derive(Debug)]
pub(super) enum PermissionPattern {
    Everything,
    Nothing,
    Matching(Box<Regex>),
}

impl PermissionPattern {
    pub(super) fn new(source: &str) -> Result<Self, Refusal> {
        Ok(match source {
            ".*" => Self::Everything,
            "" => Self::Nothing,
            _ => Self::Matching(Box::new(create_bounded_regex_builder(source).build().map_err(
                |error| {
                    Refusal::precondition(format!("invalid regular expression '{source}': {error}"))
                },
            )?)),
        })
    }

    /// A pattern that exceeds the backtracking limit is treated as not matching.
    pub(super) fn is_match(&self, name: &str) -> bool {
        match self {
            Self::Everything => true,
            Self::Nothing => false,
            Self::Matching(regex) => regex.is_match(name).unwrap_or(false),
        }
    }
}

/// Returns a builder for `source` with a limit on the compiled size. Without the limit, a recursive
/// pattern of a few bytes compiles to gigabytes.
pub(crate) fn create_bounded_regex_builder(source: &str) -> RegexBuilder {
    const MAX_INSTRUCTIONS: usize = 10_000;
    let mut builder = RegexBuilder::new(source);
    builder.max_prog_size(MAX_INSTRUCTIONS);
    builder
}

/// [`Permissions`] with their compiled patterns.
#[derive(Debug)]
pub(crate) struct CompiledPermissions {
    pub(super) permissions: Permissions,
    patterns: [PermissionPattern; 3],
}

impl CompiledPermissions {
    pub(super) fn new(permissions: Permissions) -> Result<Self, Refusal> {
        let Permissions { configure, write, read } = &permissions;
        let patterns = [
            PermissionPattern::new(configure)?,
            PermissionPattern::new(write)?,
            PermissionPattern::new(read)?,
        ];
        Ok(Self { permissions, patterns })
    }
}

/// The identity and permissions with which an operation is requested.
#[derive(Clone, Debug)]
pub(crate) struct Principal {
    pub(crate) user: String,
    pub(crate) connection: Option<u64>,
    pub(super) is_impersonator: bool,
    pub(super) scope: AccessScope,
    pub(super) topic_grants: Option<Arc<TopicGrants>>,
}

/// The resources of a vhost that a [`Principal`] may access.
#[derive(Clone, Debug)]
pub(super) enum AccessScope {
    Everything,
    Nothing,
    Granted(Arc<CompiledPermissions>),
}

impl Principal {
    /// Returns the principal of the program that embeds the broker, which has every permission.
    pub(crate) fn unrestricted() -> Self {
        Self {
            user: String::new(),
            connection: None,
            is_impersonator: true,
            scope: AccessScope::Everything,
            topic_grants: None,
        }
    }

    pub(crate) fn has_vhost_access(&self) -> bool {
        !matches!(self.scope, AccessScope::Nothing)
    }

    #[inline]
    pub(crate) fn has_unrestricted_permission(&self, permission_kind: PermissionKind) -> bool {
        match &self.scope {
            AccessScope::Everything => true,
            AccessScope::Nothing => false,
            AccessScope::Granted(compiled_permissions) => {
                matches!(
                    compiled_permissions.patterns[permission_kind as usize],
                    PermissionPattern::Everything
                )
            }
        }
    }

    pub(crate) fn check_permission(
        &self,
        permission_kind: PermissionKind,
        mut resource: Resource<'_>,
    ) -> Result<(), Refusal> {
        if resource.kind == "exchange" && resource.name.is_empty() {
            resource.name = "amq.default";
        }
        if let AccessScope::Granted(compiled_permissions) = &self.scope
            && compiled_permissions.patterns[permission_kind as usize].is_match(resource.name)
        {
            return Ok(());
        }
        if self.has_unrestricted_permission(permission_kind) {
            return Ok(());
        }
        let (permission_name, user) =
            (["configure", "write", "read"][permission_kind as usize], &self.user);
        Err(Refusal::access_refused(format!(
            "{permission_name} access to {resource} refused for user '{user}'"
        )))
    }

    /// Checks that the `user_id` property names this user, unless the user is an impersonator.
    pub(crate) fn check_user_id(&self, user_id: Text<'_>) -> Result<(), Refusal> {
        if self.is_impersonator || user_id == self.user {
            return Ok(());
        }
        Err(Refusal::precondition(format!(
            "user_id property set to '{user_id}' but authenticated user was '{}'",
            self.user
        )))
    }
}
