package cli

import (
	"strings"

	"github.com/berth/berth/api"
)

// withStatus adds a last column to a table that has a heading, and then a row for each grant or ban.
func withStatus[T any](fill func(*table, []T), statusOf func(T) *api.AccessStatus) func(*table, []T) {
	return func(t *table, items []T) {
		column := []any{"STATUS"}
		for _, item := range items {
			text := "" // an older server gives none
			if s := statusOf(item); s != nil {
				text = strings.TrimSuffix(string(s.State)+": "+s.Reason, ": ")
			}
			column = append(column, text)
		}
		t.extra = func() (cell []any) {
			cell, column = column[:1], column[1:]
			return cell
		}
		fill(t, items)
		t.extra = nil
	}
}
