import { render } from "preact";
import { useEffect, useErrorBoundary, useState } from "preact/hooks";
import { Compare } from "./compare/Compare";
import { exported } from "./data";
import { type Route, useRoute } from "./navigation";
import { Run } from "./run/Run";
import { SeveralRuns } from "./run/SeveralRuns";
import { watchScrolling } from "./scrolling";
import { RunList } from "./store/RunList";
import { Suites } from "./store/Suites";
import { chooseTheme, isDark } from "./theme";

function View({ route: { path, options } }: { route: Route }) {
  const [view, first = "", second, third] = path;
  if (exported?.runs.length === 1) return <Run run="" step={first || "summary"} />;
  if (exported && view !== "run") return <SeveralRuns runs={exported.runs} />;
  if (view === "run") return <Run key={first} run={first} step={second} />;
  if (view === "compare") {
    const level = options.level ?? "decision";
    return <Compare key={`${first} ${second}`} a={first} b={second ?? ""} level={level} chosen={third} />;
  }
  return view === "suites" ? <Suites chosen={first} /> : <RunList options={options} />;
}

function Theme() {
  const [, setChosen] = useState({});
  const flip = () => {
    chooseTheme(isDark() ? "light" : "dark");
    setChosen({});
  };
  return (
    <button type="button" class="quiet" onClick={flip}>
      {isDark() ? "Light" : "Dark"} theme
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
          <span class="dim">
            Record of {exported.runs.length > 1 ? "several runs" : "a run"}
            {exported.withheld && ", with its inner workings withheld"}
          </span>
        ) : (
          <nav aria-label="Views">
            <a href="#/" aria-current={route.path[0] ? undefined : "page"}>
              Runs
            </a>
            <a href="#/suites" aria-current={route.path[0] === "suites" ? "page" : undefined}>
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

watchScrolling();
render(<App />, document.getElementById("app") as HTMLElement);
