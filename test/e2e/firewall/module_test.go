//go:build e2e && linux

package firewall_test

import (
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

func TestLabRemovesAModuleForOneTest(t *testing.T) {
	load := func(t *testing.T) error {
		_, err := lab.NewHost(t, "a").Output(lab.Peer(t, "nft"), "add table inet t; add chain inet t c; add rule inet t c ct count over 5 drop")
		return err
	}
	t.Run("before", func(t *testing.T) { must(t, load(t)) })
	t.Run("without it", func(t *testing.T) {
		lab.RemoveModule(t, "nft_connlimit")
		if load(t) == nil {
			t.Error("the kernel took a rule that needs nft_connlimit")
		}
	})
	t.Run("after", func(t *testing.T) { must(t, load(t)) })
}
