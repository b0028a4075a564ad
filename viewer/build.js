// Bundles the page into the Python package. The result is committed, so that installing dejarun needs no Node.
import { readFileSync } from "node:fs";
import { build } from "esbuild";

const { dependencies } = JSON.parse(readFileSync("package.json", "utf8"));
const notices = Object.entries(dependencies).map(
  ([name, version]) =>
    `${name} ${version}\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8").replaceAll("\r", "")}`,
);
const generated = "/* Generated from viewer/ by `npm run build`. */";

await build({
  entryPoints: [
    { in: "src/main.tsx", out: "viewer" },
    { in: "src/styles/index.css", out: "viewer" },
  ],
  outdir: "../src/dejarun/_viewer/static",
  bundle: true,
  minify: true,
  target: ["chrome123", "firefox121", "safari17.5"],
  banner: { js: generated, css: generated },
  footer: { js: `/* This file includes:\n\n${notices.join("\n")}*/` },
});
