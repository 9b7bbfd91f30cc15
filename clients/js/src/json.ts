// Checks for JSON that comes from a file.

export type Check = (value: unknown) => boolean;

export const isText = (value: unknown): value is string => typeof value === "string";

export const isSize = (value: unknown): value is number =>
  Number.isSafeInteger(value) && (value as number) >= 0;

export const isRecord = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !Array.isArray(value);

export function listOf(check: Check): Check {
  return (value) => Array.isArray(value) && value.every(check);
}

export function recordOf(check: Check): Check {
  return (value) => isRecord(value) && Object.values(value).every(check);
}

export function optional(check: Check): Check {
  return (value) => value === undefined || check(value);
}

export function fields(checks: Record<string, Check>): Check {
  return (value) =>
    isRecord(value) && Object.entries(checks).every(([key, check]) => check(value[key]));
}

/** The object that this JSON holds, if it holds one. */
export function parseRecord(json: string | Uint8Array): Record<string, unknown> | undefined {
  try {
    const text = isText(json) ? json : new TextDecoder("utf-8", { fatal: true }).decode(json);
    const value: unknown = JSON.parse(text);
    return isRecord(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** The order of keys does not count. */
export function isSame(a: unknown, b: unknown): boolean {
  const sorted = (_: string, value: unknown) =>
    isRecord(value)
      ? Object.fromEntries(Object.entries(value).sort(([x], [y]) => (x < y ? -1 : 1)))
      : value;
  return JSON.stringify(a, sorted) === JSON.stringify(b, sorted);
}
