import { clip } from "../format";
import type { CandidateTable } from "../types";

/** The table that `dejarun test` prints for several models, without the columns that are empty. */
export function Candidates({ table: { headings, rows } }: { table: CandidateTable }) {
  const columns = [...headings.keys()].filter((at) => rows.some((row) => row[at]?.length));
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
    <section class="candidates" aria-label="Models" tabIndex={0}>
      <table aria-label="Candidates">
        <thead>
          <tr>
            {columns.map((at) => (
              <th key={at}>{headings[at]}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row, place) => (
            <tr key={place}>
              {columns.map((at) => (
                <td key={at}>
                  {row[at]?.map((line) => (
                    <div key={line}>{clip(line, 200)}</div>
                  ))}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </section>
  );
}
