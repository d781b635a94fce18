// A table with sorting, filtering and pagination, all of which persist when its rows are refreshed.

import { createButton, createElement, createMutedText, formatNumber, setChildren } from "./dom.js";

const PAGE_SIZE = 50;
const collator = new Intl.Collator(undefined, { numeric: true });

/**
 * Creates a table. Each of `columns` has a `title`, and optionally `getValue(item)` for sorting and
 * filtering, `renderCell(item)` to display something other than that value, and `isNumeric`.
 * Returns the table's `element`, and `render(items)`, which replaces its rows.
 */
export function createTable(columns, { emptyText, hasFilter = false }) {
  let [items, pageIndex, sortColumn, isDescending, filterText] = [[], 0, null, false, ""];
  const [headerRow, body, footer, rangeLabel] = [
    createElement("tr"),
    createElement("tbody"),
    createElement("footer"),
    createMutedText(),
  ];
  const createPageHandler = (step) => () => ((pageIndex += step), renderTable());
  const [previousButton, nextButton] = [
    createButton("Previous", createPageHandler(-1)),
    createButton("Next", createPageHandler(1)),
  ];
  const oninput = (event) => (
    ([filterText, pageIndex] = [event.target.value.toLowerCase(), 0]),
    renderTable()
  );
  const filterInput =
    hasFilter &&
    createElement("input", {
      type: "search",
      placeholder: "Filter",
      "aria-label": "Filter",
      oninput,
    });

  function sortByColumn(column) {
    isDescending = sortColumn === column ? !isDescending : Boolean(column.isNumeric);
    [sortColumn, pageIndex] = [column, 0];
    columns.forEach((otherColumn, index) => {
      headerRow.children[index].ariaSort =
        otherColumn !== column ? null : isDescending ? "descending" : "ascending";
    });
    renderTable();
  }

  function filterAndSortItems() {
    const searchableColumns = columns.filter((column) => column.getValue && !column.isNumeric);
    const matchesFilter = (item) =>
      searchableColumns.some((column) => column.getValue(item).toLowerCase().includes(filterText));
    const rows = filterText ? items.filter(matchesFilter) : [...items];
    if (!sortColumn) return rows;
    const compare = sortColumn.isNumeric ? (a, b) => a - b : collator.compare;
    return rows.sort(
      (a, b) => compare(sortColumn.getValue(a), sortColumn.getValue(b)) * (isDescending ? -1 : 1),
    );
  }

  function createRow(item) {
    const cells = columns.map(({ renderCell, getValue, isNumeric }) =>
      createElement(
        "td",
        { class: isNumeric && "numeric" },
        renderCell ? renderCell(item) : isNumeric ? formatNumber(getValue(item)) : getValue(item),
      ),
    );
    return createElement("tr", {}, cells);
  }

  // Keeps unchanged cells, so that a refresh does not interrupt a click or clear a text selection.
  function patchRow(oldRow, newRow) {
    const isSameItem =
      oldRow.firstChild.isEqualNode(newRow.firstChild) && oldRow.itemKey === newRow.itemKey;
    if (!isSameItem) return oldRow.replaceWith(newRow);
    [...newRow.children].forEach((cell, index) => {
      if (!cell.isEqualNode(oldRow.children[index])) oldRow.children[index].replaceWith(cell);
    });
  }

  function renderTable() {
    const rows = filterAndSortItems();
    const pageCount = Math.max(1, Math.ceil(rows.length / PAGE_SIZE));
    pageIndex = Math.min(pageIndex, pageCount - 1);
    const pageItems = rows.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
    const newRows = pageItems.map((item) =>
      Object.assign(createRow(item), { itemKey: getItemKey(item) }),
    );
    if (!newRows.length) {
      newRows.push(
        createElement(
          "tr",
          {},
          createElement(
            "td",
            { colspan: columns.length, class: "empty" },
            filterText ? "No rows match the filter." : emptyText,
          ),
        ),
      );
    }
    while (body.children.length > newRows.length) body.lastChild.remove();
    newRows.forEach((newRow, index) =>
      body.children[index] ? patchRow(body.children[index], newRow) : body.append(newRow),
    );
    rangeLabel.textContent = `${formatNumber(pageIndex * PAGE_SIZE + 1)} to ${formatNumber(pageIndex * PAGE_SIZE + pageItems.length)} of ${formatNumber(rows.length)}`;
    [footer.hidden, previousButton.disabled, nextButton.disabled] = [
      pageCount === 1,
      pageIndex === 0,
      pageIndex === pageCount - 1,
    ];
  }

  const createColumnTitle = (column) =>
    column.getValue
      ? createButton(column.title, () => sortByColumn(column), "plain")
      : column.title;
  setChildren(
    headerRow,
    columns.map((column) =>
      createElement("th", { class: column.isNumeric && "numeric" }, createColumnTitle(column)),
    ),
  );
  setChildren(footer, rangeLabel, previousButton, nextButton).hidden = true;
  const element = createElement(
    "div",
    { class: "table" },
    filterInput,
    createElement(
      "div",
      { class: "scroll" },
      createElement("table", {}, createElement("thead", {}, headerRow), body),
    ),
    footer,
  );
  return { element, render: (newItems) => ((items = newItems), renderTable()) };
}

/** Identifies `item`. A row's event handlers capture its item, so reuse requires an equal key. */
const getItemKey = (item) =>
  JSON.stringify([
    item.vhost,
    item.name,
    item.user,
    item.source,
    item.destination_type,
    item.destination,
    item.properties_key,
  ]);
