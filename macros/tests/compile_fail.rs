//! Compile-fail tests. Each invalid input produces one error, at the span of the offending token.
//! `TRYBUILD=overwrite` regenerates the expected output.

#[test]
fn derive_macros_report_invalid_attributes() {
    trybuild::TestCases::new().compile_fail("tests/macro_errors/*.rs");
}

#[test]
#[rustversion::attr(
    not(stable(1.95)),
    ignore = "the expected output matches the diagnostics of Rust 1.95"
)]
fn compiler_reports_type_and_const_evaluation_errors() {
    trybuild::TestCases::new().compile_fail("tests/compiler_errors/*.rs");
}
