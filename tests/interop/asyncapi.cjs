// Validates the document on standard input with the official AsyncAPI parser. Exits with status 1
// if the document has errors or defines no messages.
const { readFileSync } = require("node:fs");
const { Parser } = require("@asyncapi/parser");

new Parser().parse(readFileSync(0, "utf8")).then(({ document, diagnostics }) => {
  const errors = diagnostics.filter(({ severity }) => severity === 0);
  if (!document || errors.length > 0 || document.allMessages().length === 0) {
    console.error(diagnostics);
    process.exit(1);
  }
  console.log(`AsyncAPI ${document.version()}: ${document.channels().length} channels`);
});
