//! The query parameters of all list endpoints: column selection, sorting, name filter and
//! pagination.

use std::cmp::Ordering;

use axum::{Json, http::StatusCode, response::IntoResponse};
use fancy_regex::Regex;
use serde::Serialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{ApiError, ApiResult, RequestContext, respond_with_json};
use crate::{engine::access::create_bounded_regex_builder, model::error::Refusal};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 500;
const MAX_COLUMNS: usize = 100;
/// The filter is matched against every name, so the cost of each match must be bounded.
const MAX_BACKTRACKING: usize = 1000;
const MAX_FILTER_BYTES: usize = 255;
const MAX_COMPILED_REGEX_BYTES: usize = 1 << 20;

/// Returns the value in `item` at a dotted `path`, such as `message_stats.publish`.
fn get_nested_field<'a>(item: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(item, |item, key| item.get(key))
}

fn compare_values(a: &Value, b: &Value) -> Ordering {
    let to_number = |value: &Value| value.as_f64().unwrap_or(f64::MIN);
    (to_number(a).total_cmp(&to_number(b)))
        .then_with(|| a.as_str().cmp(&b.as_str()))
        .then_with(|| a.as_bool().cmp(&b.as_bool()))
}

/// An item as JSON text, which uses a fraction of the memory of its `Value` tree.
type Row = Box<RawValue>;

#[derive(Serialize)]
struct Page<'a> {
    total_count: usize,
    filtered_count: usize,
    item_count: usize,
    page: usize,
    page_size: usize,
    page_count: usize,
    items: &'a [Row],
}

/// The parameters of a paginated request.
struct Pagination {
    page: usize,
    page_size: usize,
    /// As in RabbitMQ, the name filter applies only to paginated requests.
    name_filter: Option<Regex>,
}

impl Pagination {
    fn matches_name(&self, name: &str) -> bool {
        self.name_filter.as_ref().is_none_or(|regex| regex.is_match(name).unwrap_or(false))
    }

    fn select_page<'a, T>(&self, items: &'a [T]) -> ApiResult<&'a [T]> {
        let (page, page_count) = (self.page, items.len().div_ceil(self.page_size));
        if page > page_count.max(1) {
            let reason = format!("page {page} is out of range: page_count={page_count}");
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
        }
        Ok(items.chunks(self.page_size).nth(page - 1).unwrap_or_default())
    }

    fn respond_with_rows(
        &self,
        items: &[Row],
        total_count: usize,
        filtered_count: usize,
    ) -> ApiResult {
        let Self { page, page_size, .. } = *self;
        let (item_count, page_count) = (items.len(), filtered_count.div_ceil(page_size));
        let page =
            Page { total_count, filtered_count, item_count, page, page_size, page_count, items };
        Ok(Json(page).into_response())
    }
}

impl RequestContext {
    pub(in crate::management) fn respond_with_item(&self, item: Option<Value>) -> ApiResult {
        respond_with_json(self.select_columns(item.ok_or_else(ApiError::not_found)?))
    }

    pub(in crate::management) fn respond_with_list(
        &self,
        items: impl IntoIterator<Item = Value>,
    ) -> ApiResult {
        self.respond_with_page(&mut items.into_iter())
    }

    /// Like [`respond_with_list`](Self::respond_with_list), but calls `describe_item` only for the
    /// requested page, unless the list is sorted by a field other than `name`. `describe_item`
    /// returns `None` for an item that no longer exists.
    pub(in crate::management) fn respond_with_named_items<T>(
        &self,
        mut items: Vec<(String, T)>,
        describe_item: impl Fn(&str, &T) -> Option<Value>,
    ) -> ApiResult {
        let describe_item = |(name, item): &(String, T)| describe_item(name, item);
        let sort_path = self.query_param("sort");
        let pagination = self.parse_pagination()?;
        let Some(pagination) = pagination.filter(|_| sort_path.is_none_or(|path| path == "name"))
        else {
            return self.respond_with_list(items.iter().filter_map(describe_item));
        };
        let total_count = items.len();
        items.retain(|(name, _)| !self.is_abandoned() && pagination.matches_name(name));
        if sort_path.is_some() {
            items.sort_by(|(a, _), (b, _)| a.cmp(b));
        }
        if self.parse_query_flag("sort_reverse")? {
            items.reverse();
        }
        let page_items = pagination.select_page(&items)?.iter().filter_map(describe_item);
        let rows = page_items.map(|item| self.build_row(item)).collect::<ApiResult<Vec<_>>>()?;
        pagination.respond_with_rows(&rows, total_count, items.len())
    }

    // Not generic, because one instantiation per iterator type would increase the idle broker's
    // memory use.
    fn respond_with_page(&self, items: &mut dyn Iterator<Item = Value>) -> ApiResult {
        let Some(pagination) = self.parse_pagination()? else {
            return Ok(Json(self.build_rows(items)?).into_response());
        };
        let mut total_count = 0;
        let rows =
            self.build_rows(&mut items.take_while(|_| !self.is_abandoned()).filter(|item| {
                total_count += 1;
                pagination.matches_name(item["name"].as_str().unwrap_or_default())
            }))?;
        pagination.respond_with_rows(pagination.select_page(&rows)?, total_count, rows.len())
    }

    /// Returns `None` if the query has no `page` parameter.
    fn parse_pagination(&self) -> ApiResult<Option<Pagination>> {
        let Some(page) = self.query_param("page") else { return Ok(None) };
        let size = self.query_param("page_size").map_or(Ok(DEFAULT_PAGE_SIZE), str::parse);
        let (Ok(page @ 1..), Ok(page_size @ 1..=MAX_PAGE_SIZE)) = (page.parse::<usize>(), size)
        else {
            let reason =
                format!("page must be at least 1, and page_size must be from 1 to {MAX_PAGE_SIZE}");
            let error = "invalid_pagination_parameters";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, error, reason));
        };
        Ok(Some(Pagination { page, page_size, name_filter: self.build_name_filter()? }))
    }

    /// Serializes `items` with the columns and sort order that the query specifies. Stops early if
    /// the client disconnects.
    fn build_rows(&self, items: &mut dyn Iterator<Item = Value>) -> ApiResult<Vec<Row>> {
        let (sort_path, reverse) =
            (self.query_param("sort"), self.parse_query_flag("sort_reverse")?);
        let keyed_rows = items.take_while(|_| !self.is_abandoned()).map(|item| {
            let key = sort_path
                .and_then(|sort_path| get_nested_field(&item, sort_path))
                .cloned()
                .unwrap_or_default();
            self.build_row(item).map(|row| (key, row))
        });
        let mut keyed_rows = keyed_rows.collect::<ApiResult<Vec<_>>>()?;
        keyed_rows.sort_by(|(a, _), (b, _)| compare_values(a, b));
        if reverse {
            keyed_rows.reverse();
        }
        Ok(keyed_rows.into_iter().map(|(_, row)| row).collect())
    }

    fn build_row(&self, item: Value) -> ApiResult<Row> {
        to_raw_value(&self.select_columns(item))
            .map_err(|error| Refusal::internal(error.to_string()).into())
    }

    fn select_columns(&self, item: Value) -> Value {
        let Some(columns) = self.query_param("columns").filter(|list| !list.is_empty()) else {
            return item;
        };
        let mut selected = json!({});
        for path in columns.split(',').take(MAX_COLUMNS) {
            if let Some(value) = get_nested_field(&item, path) {
                // `path` traverses only objects in `item`, and therefore only objects or nulls in
                // `selected`.
                *path.split('.').fold(&mut selected, |inner, key| &mut inner[key]) = value.clone();
            }
        }
        selected
    }

    fn build_name_filter(&self) -> ApiResult<Option<Regex>> {
        let Some(name) = self.query_param("name") else { return Ok(None) };
        if name.len() > MAX_FILTER_BYTES {
            return Err(ApiError::bad_request(format!(
                "name is longer than {MAX_FILTER_BYTES} bytes"
            )));
        }
        let pattern = if self.parse_query_flag("use_regex")? {
            name.into()
        } else {
            fancy_regex::escape(name)
        };
        let regex = create_bounded_regex_builder(&pattern)
            .delegate_size_limit(MAX_COMPILED_REGEX_BYTES)
            .case_insensitive(true)
            .backtrack_limit(MAX_BACKTRACKING)
            .build()
            .map_err(|error| ApiError::bad_request(format!("invalid name filter: {error}")))?;
        Ok(Some(regex))
    }
}
