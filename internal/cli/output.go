package cli

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
)

// choice is a flag that takes one of a few words. The first is the default.
type choice struct {
	value   string
	allowed []string
}

func addChoice(cmd *cobra.Command, name, short, usage string, allowed ...string) *choice {
	c := &choice{value: allowed[0], allowed: allowed}
	cmd.Flags().VarP(c, name, short, usage)
	// This fails only for a flag that does not exist, or is registered twice.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(allowed, cobra.ShellCompDirectiveNoFileComp))
	return c
}

func (c *choice) String() string { return c.value }
func (c *choice) Type() string   { return strings.Join(c.allowed, "|") }

func (c *choice) Set(value string) error {
	if !slices.Contains(c.allowed, value) {
		return fmt.Errorf("choose one of %s", strings.Join(c.allowed, ", "))
	}
	c.value = value
	return nil
}

// output is the -o flag.
type output struct{ format *choice }

func addOutput(cmd *cobra.Command) output {
	return output{addChoice(cmd, "output", "o", "output format", "table", "json")}
}

func (o output) isJSON() bool { return o.format.value == "json" }

// print writes value as JSON if that was asked for, and else the table that fill builds.
func (o output) print(cmd *cobra.Command, value any, fill func(*table)) error {
	if o.isJSON() {
		return printJSON(cmd.OutOrStdout(), value)
	}
	t := newTable(cmd.OutOrStdout())
	fill(t)
	return t.flush()
}

func printJSON(w io.Writer, value any) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	enc.SetEscapeHTML(false)
	return enc.Encode(value)
}

func warn(cmd *cobra.Command, warnings []string) {
	for _, warning := range warnings {
		cmd.PrintErrln("warning:", printable(warning))
	}
}

// table aligns rows in columns.
type table struct {
	w *tabwriter.Writer
	// buffer spares a system call for each cell and its padding.
	buffer *bufio.Writer
	// extra, if set, gives further cells for each row in turn.
	extra func() []any
}

func newTable(w io.Writer) *table {
	buffer := bufio.NewWriter(w)
	return &table{w: tabwriter.NewWriter(buffer, 0, 0, 2, ' ', 0), buffer: buffer}
}

// printable keeps control characters in users' text from reaching the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return '?'
		}
		return r
	}, text)
}

// row adds a row. An empty cell shows as a dash.
func (t *table) row(cells ...any) {
	if t.extra != nil {
		cells = append(cells, t.extra()...)
	}
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = cmp.Or(printable(fmt.Sprint(cell)), "-")
	}
	_, _ = fmt.Fprintln(t.w, strings.Join(texts, "\t")) // flush reports a failed write
}

func (t *table) flush() error { return cmp.Or(t.w.Flush(), t.buffer.Flush()) }

// logging holds the flags of a command that runs until it is stopped.
type logging struct{ format, level *choice }

func addLogging(cmd *cobra.Command) logging {
	return logging{
		format: addChoice(cmd, "log-format", "", "format of the log", "text", "json"),
		level:  addChoice(cmd, "log-level", "", "least level to log", "info", "debug", "warn", "error"),
	}
}

func (l logging) logger(cmd *cobra.Command) *slog.Logger {
	var level slog.Level
	_ = level.UnmarshalText([]byte(l.level.value)) // the flag takes only valid levels
	return l.loggerTo(cmd.ErrOrStderr(), level)
}

func (l logging) loggerTo(w io.Writer, level slog.Level) *slog.Logger {
	opts := &slog.HandlerOptions{Level: level}
	if l.format.value == "json" {
		return slog.New(slog.NewJSONHandler(w, opts))
	}
	return slog.New(slog.NewTextHandler(w, opts))
}
