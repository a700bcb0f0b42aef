package ports

import (
	"fmt"
	"slices"
	"testing"

	"github.com/berth/berth/api"
)

func TestEffects(t *testing.T) {
	base := api.Range{
		Name: "a", Ports: api.Spans{{First: 10, Last: 19}}, Allow: []api.Source{"10.1.0.0/16"},
		Nodes: api.Labels{"pool": "edge"}, PerSource: api.PerSource{Flows: 32},
	}
	const takes = "note: takes 10-19 from range a"
	for name, c := range map[string]struct {
		edit func(*api.Range)
		want []string
	}{
		"nothing":    {func(*api.Range) {}, nil},
		"a new name": {func(r *api.Range) { r.Name = "b" }, []string{takes}},
		"other numbers": {func(r *api.Range) { r.Ports = api.Spans{{First: 15, Last: 24}} }, []string{
			"closes: guards 20-24, in no range until now: claimed ports are open to 10.1.0.0/16",
			"note: except a number on which another program already listens; berth doctor lists such nodes",
			"opens: opens 10-14 to anyone: no longer filtered",
		}},
		"a new name and any source": {func(r *api.Range) { r.Name, r.Allow = "b", []api.Source{api.AnySource} }, []string{takes, "opens: opens 10-19 to anyone"}},
		"a new name and no limit": {func(r *api.Range) { r.Name, r.PerSource = "b", api.PerSource{} }, []string{
			takes, fmt.Sprintf("opens: perSource: %s (before: %s)", api.PerSource{}, base.PerSource),
		}},
		"a new name and other nodes": {func(r *api.Range) { r.Name, r.Nodes = "b", api.Labels{"pool": "db"} }, []string{
			takes, "opens: guards nodes with pool=db, and no others (before: nodes with pool=edge)",
		}},
		"more nodes": {func(r *api.Range) { r.Nodes = nil }, []string{"closes: guards all nodes, and no others (before: nodes with pool=edge)"}},
		"blocks":     {func(r *api.Range) { r.BlockSize = 5 }, []string{"note: blockSize: 5 (before: 1)"}},
	} {
		next := base
		c.edit(&next)
		var got []string
		for _, e := range Effects(Ranges{base}.ChangesTo(Ranges{next})) {
			got = append(got, fmt.Sprintf("%s: %s", e.Kind, e.Text))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
