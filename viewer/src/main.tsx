import { render } from "preact";
import { useEffect, useErrorBoundary, useState } from "preact/hooks";
import { Compare } from "./compare/Compare";
import { exported } from "./data";
import { useRoute } from "./navigation";
import { Run } from "./run/Run";
import { RunList } from "./store/RunList";
import { Suites } from "./store/Suites";

function View({ route: [view, first = "", second, third] }: { route: string[] }) {
  if (exported) return <Run run="" step={first || "summary"} />;
  if (view === "run") return <Run key={first} run={first} step={second} />;
  if (view === "compare") return <Compare key={`${first} ${second}`} a={first} b={second ?? ""} chosen={third} />;
  return view === "suites" ? <Suites chosen={first} /> : <RunList />;
}

function Theme() {
  const [isDark, setDark] = useState(matchMedia("(prefers-color-scheme: dark)").matches);
  const flip = () => {
    document.documentElement.dataset.theme = isDark ? "light" : "dark";
    setDark(!isDark);
  };
  return (
    <button type="button" class="quiet" onClick={flip}>
      {isDark ? "Light" : "Dark"} theme
    </button>
  );
}

function App() {
  const route = useRoute();
  const [error, reset] = useErrorBoundary();
  useEffect(reset, [route]);
  return (
    <>
      <header class="top">
        <span class="brand">dejarun</span>
        {exported ? (
          <span class="dim">Record of a run{exported.withheld && ", with system prompts and source withheld"}</span>
        ) : (
          <nav aria-label="Views">
            <a href="#/" aria-current={route[0] ? undefined : "page"}>
              Runs
            </a>
            <a href="#/suites" aria-current={route[0] === "suites" ? "page" : undefined}>
              Suites
            </a>
          </nav>
        )}
        <Theme />
      </header>
      <main>
        {error ? (
          <p role="alert" class="notice bad">
            This could not be shown: {String(error)}. Go back, or try <code>dejarun show</code>.
          </p>
        ) : (
          <View route={route} />
        )}
      </main>
    </>
  );
}

render(<App />, document.getElementById("app") as HTMLElement);
