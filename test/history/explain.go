package history

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/anishathalye/porcupine"
)

// unexplained describes where the longest legal order of a group's operations
// ends: the operations of which none can come next, and those around them.
func unexplained(ops []porcupine.Operation, info porcupine.LinearizationInfo) string {
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	var state table
	placed := make([]bool, len(ops))
	for _, i := range longest {
		placed[i] = true
		state.step(ops[i].Input.(operation))
	}
	// The next must begin before the first of those that are left has ended.
	first := porcupine.Operation{Return: math.MaxInt64}
	for i, op := range ops {
		if !placed[i] && op.Return <= first.Return {
			first = op
		}
	}
	var shown []int
	for i, op := range ops {
		if op.Call <= first.Return && (!placed[i] || op.Return >= first.Call) {
			shown = append(shown, i)
		}
	}
	slices.SortFunc(shown, func(a, b int) int { return cmp.Compare(ops[a].Call, ops[b].Call) })

	var text strings.Builder
	fmt.Fprintf(&text, "After %d of %d operations these are held: %s\n", len(longest), len(ops), state)
	rows := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(rows, "\tFROM\tTO\tCALL\tANSWER")
	for _, i := range shown {
		mark, op := "unexplained", ops[i].Input.(operation)
		if placed[i] {
			mark = ""
		}
		fmt.Fprintf(rows, "%s\t%s\t%s\t%s\t%s\n", mark, time.Duration(op.call), time.Duration(op.done), op.request(), op.answer())
	}
	_ = rows.Flush() // a Builder takes every write
	return text.String()
}

func (t table) String() string {
	var held []string
	for name, g := range t {
		if g.uid != "" {
			held = append(held, fmt.Sprintf("name %d: %s", name, g))
		}
	}
	return cmp.Or(strings.Join(held, "; "), "none")
}

func (g grant) String() string {
	return fmt.Sprintf("%d on %s for %s, uid %s", g.port, g.node, g.service, g.uid)
}

func (op operation) request() string {
	switch op.kind {
	case claim:
		return fmt.Sprintf("claim name %d on %s for %s", op.name, op.node, op.service)
	case release:
		return fmt.Sprintf("release name %d, uid %s", op.name, op.uid)
	}
	return fmt.Sprintf("read name %d", op.name)
}

func (op operation) answer() string {
	if op.grant.uid != "" {
		return op.grant.String()
	}
	return cmp.Or(string(op.code), "done")
}
