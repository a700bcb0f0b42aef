package ledger

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func (w *world) ban(name, rangeName string, from ...api.Source) {
	w.must(w.steps(func() Step {
		step, _ := w.state.PutBan(admin(), api.Ban{Name: name, Range: rangeName, From: from}, w.now)
		return step
	}))
}

// bans checks them, written NAME@RANGE, also as a server that starts now has them.
func (w *world) bans(want string) {
	w.t.Helper()
	var got []string
	for _, b := range w.reloaded().Bans(w.now) {
		got = append(got, b.Name+"@"+b.Range)
	}
	if strings.Join(got, " ") != want {
		w.t.Fatalf("the bans are %q, want %q", got, want)
	}
}

func TestABanFollowsItsNumbers(t *testing.T) {
	const unmoved = "list-game@game list-game.part2@game mine@game"
	for name, c := range map[string]struct {
		// files are applied in turn, each with Prune.
		files []string
		want  string
	}{
		"a range is renamed":                   {[]string{"play=100-109"}, "list-play@play list-play.part2@play mine@play"},
		"and renamed back":                     {[]string{"play=100-109", "game=100-109"}, unmoved},
		"it is removed, and made anew":         {[]string{"other=300", "other=300 play=100-109"}, "list-play@play list-play.part2@play mine@play"},
		"it is split":                          {[]string{"game=100-104 b=105-109"}, "list-b@b list-b.part2@b list-game@game list-game.part2@game mine@game mine-b@b"},
		"it shrinks, and another then grows":   {[]string{"game=100-104 b=300", "game=100-104 b=105,300"}, "list-b@b list-b.part2@b list-game@game list-game.part2@game mine@game mine-b@b"},
		"it is split into two new ones":        {[]string{"a=100-104 b=105-109"}, "list-a@a list-a.part2@a list-b@b list-b.part2@b mine@a mine-b@b"},
		"the two are made one after the other": {[]string{"a=100-104", "a=100-104 b=105-109"}, "list-a@a list-a.part2@a list-b@b list-b.part2@b mine@a mine-b@b"},
		"it is split, and joined again":        {[]string{"game=100-104 b=105-109", "game=100-109"}, "list-game@game list-game.part2@game mine@game mine-game@game"},
		"it grows":                             {[]string{"game=100-119"}, unmoved},
		"a new range has other numbers":        {[]string{"game=100-104", "game=100-104 b=200"}, unmoved},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "game=100-109")
			w.ban("list-game", "game", "192.0.2.1")
			w.ban("list-game.part2", "game", "192.0.2.2")
			w.ban("mine", "game", "192.0.2.3")
			for _, file := range c.files {
				w.must(w.apply(api.Apply{Ranges: w.ranges(strings.Fields(file)...), Prune: true}))
			}
			w.bans(c.want)
		})
	}
}

func TestAMovedBanReplacesNoOther(t *testing.T) {
	w := newWorld(t, "game=100-109", "web=200")
	w.ban("list-game", "game", "192.0.2.1")
	w.ban("list-web", "web", "192.0.2.2")
	w.ban("everywhere", "", "192.0.2.3")
	w.must(w.apply(api.Apply{Ranges: w.ranges("web=100-109,200"), Prune: true}))
	w.bans("everywhere@ list-web@web list-web-2@web")
}

func TestABanAndARenameThatOverlookEachOtherDoNotBothCommit(t *testing.T) {
	for _, banFirst := range []bool{true, false} {
		w := newWorld(t, "game=100-109")
		request := Reconfigure{Apply: api.Apply{Ranges: w.ranges("play=100-109"), Prune: true}, ID: "rename"}
		mark, _ := w.state.Reconfigure(request, w.now)
		w.commit(nil, mark.Txn)
		first, _ := w.state.Reconfigure(request, w.now)
		second, _ := w.state.PutBan(admin(), api.Ban{Name: "b", Range: "game", From: []api.Source{"192.0.2.1"}}, w.now)
		if banFirst {
			first, second = second, first
		}
		if !w.commit(nil, first.Txn)[0] || w.commit(nil, second.Txn)[0] {
			t.Errorf("with the ban first (%t), not just the first went in", banFirst)
		}
	}
}

func TestARenameIsRefusedIfItsBansCannotFollow(t *testing.T) {
	w := newWorld(t, "game=100-109")
	for i := range maxMovedBans + 1 {
		w.ban(fmt.Sprint("b", i), "game", "192.0.2.1")
	}
	w.refused(w.apply(api.Apply{Ranges: w.ranges("play=100-109"), Prune: true}), api.CodeTooLarge, "make them again without --range")
	w.claim("100", "a", "x,range=game")
}
