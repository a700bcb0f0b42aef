package ledger

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func TestPortsTakeWholeBlocks(t *testing.T) {
	w := newWorld(t)
	ranges := w.ranges("default=100-144,200-209")
	ranges[0].BlockSize = 10
	w.must(w.apply(api.Apply{Ranges: ranges}))
	w.claim("100", "one", "x")
	w.claim("110-120", "pair", "x,count=11")
	w.claim("100", "other-protocol", "x,protocol=udp")
	w.refused(w.try("inside", "x,host=105"), api.CodeInvalid, "does not start a whole block")
	w.refused(w.try("leftover", "x,host=140"), api.CodeInvalid, "does not start a whole block")
	w.refused(w.try("tail", "x,host=120"), api.CodePortTaken, "pair")
	w.refused(w.try("across", "x,count=20"), api.CodeRangeExhausted, "no room for 2 of its blocks")
	if u := w.state.Usage("n1")[0]; u.Free != 20 {
		t.Errorf("two blocks are free, but the usage is %+v", u)
	}

	t.Log("a block that is cooling is taken last, and goes back to its name")
	w.release("pair")
	w.release("one")
	w.claim("130", "a", "x")
	w.claim("200", "b", "x")
	w.claim("110", "c", "x")
	w.claim("100", "one", "x")
	w.claim("120", "d", "x")
	w.refused(w.try("e", "x"), api.CodeRangeExhausted, "blocks of 10")
}

func TestAStickyNumberOutlastsItsCooldown(t *testing.T) {
	w := newWorld(t, "default=100-103")
	w.claim("100 101", "keeper", "x,sticky", "y")
	w.release("keeper")
	w.wait(24 * time.Hour)
	w.state = w.reloaded()
	w.claim("101", "a", "x")
	w.claim("100 102", "keeper", "x,sticky", "y")
	w.release("keeper")
	w.wait(24 * time.Hour)

	t.Log("another name gets it only after the free and the cooling numbers")
	w.release("a")
	for i, want := range []string{"102", "103", "101", "100"} {
		w.claim(want, fmt.Sprint("b", i), "x")
	}
	w.wait(24 * time.Hour)
	if left := len(w.state.releases); left != 0 {
		t.Errorf("%d releases are remembered, though none has a number to give", left)
	}
}

func TestANodeRemembersNoMoreNamesThanItHasNumbers(t *testing.T) {
	w := newWorld(t, "default=100-102")
	for i := range 50 {
		name := fmt.Sprint("pod", i)
		w.must(w.try(name, "x,sticky"))
		w.release(name)
	}
	w.wait(time.Hour)
	if left := len(w.state.releases); left != 3 {
		t.Errorf("%d names are remembered", left)
	}
}

func TestBothTargetAddressesAreKeptAndChecked(t *testing.T) {
	w := newWorld(t, "default=100-102")
	w.must(w.putNode(api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1"), ForwardTo: []netip.Prefix{netip.MustParsePrefix("10.244.0.0/24")}}))
	both := w.request("a", "x", `{"targetAddresses": ["10.244.0.2", "fd00::2"]}`)
	w.refused(w.put(api.Token{Name: "w", Role: api.RoleWorkload}, both).Err, api.CodeForbidden, "fd00::2")
	w.claim("100", "a", "x", `{"targetAddress": "10.244.0.2"}`)
	w.claim("100", "a", "x", `{"targetAddresses": ["10.244.0.2", "fd00::2"]}`)
	if stored, _ := w.reloaded().Claim("a"); !slices.Equal(stored.Targets(), both.TargetAddresses) {
		t.Errorf("the targets are %v", stored.Targets())
	}
}

func TestABlockThatNeedsRoomCostsNoOtherNameItsNumber(t *testing.T) {
	for _, kept := range []string{"ctl,sticky", "ctl"} {
		w := newWorld(t, "default=100-109")
		w.claim("104", "media", kept, `{"avoid":"100-103"}`)
		w.claim("106", "victim", kept, `{"avoid":"100-105"}`)
		w.release("victim")
		w.release("media")
		w.claim("107 100-105", "media", kept, "rtp,count=6")
		w.claim("106", "victim", kept)
	}
}

func TestANumberDoesNotGoBackOffABlocksEdge(t *testing.T) {
	w := newWorld(t, "default=100-129")
	w.claim("105", "a", "x", `{"avoid":"100-104"}`)
	w.release("a")
	ranges := w.ranges("default=100-129")
	ranges[0].BlockSize = 10
	w.must(w.apply(api.Apply{Ranges: ranges}))
	w.claim("110", "a", "x")
}
