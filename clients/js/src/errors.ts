export type ErrorCode = "USAGE" | "IO" | "FORMAT" | "STATE" | "BATCH" | "NON_FINITE" | "RUNTIME";

/** Every failure of this package. `code` says what kind it is. */
export class OnnxgradError extends Error {
  override readonly name = "OnnxgradError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: { cause: unknown },
  ) {
    super(message, options);
  }
}

/** Gives the errors of other libraries a code, and says what was being done. */
export async function attempt<T>(code: ErrorCode, what: string, act: () => Promise<T>): Promise<T> {
  try {
    return await act();
  } catch (cause) {
    if (cause instanceof OnnxgradError) throw cause;
    const reason = cause instanceof Error ? cause.message : String(cause);
    throw new OnnxgradError(code, `cannot ${what}: ${reason}`, { cause });
  }
}

export function quoted(names: readonly string[]): string {
  const shown = names.slice(0, 8).map((name) => `'${name}'`);
  const hidden = names.length - shown.length;
  return shown.join(", ") + (hidden ? ` and ${hidden} more` : "");
}
