//go:build e2e

package nft

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/nftables"

	"github.com/berth/berth/internal/testkit/lab"
)

func TestAFeatureThatTheKernelLacksIsNamed(t *testing.T) {
	err := lab.NewHost(t, "node").Do(func() error {
		l, err := dial()
		if err != nil {
			return err
		}
		defer l.close()
		// No kernel has this kind of chain, and it answers as it does for a missing module.
		absent := feature{"a made-up kind of chain", "nft_made_up", "made_up", leave()}
		refusal := l.transact(func(tx *transaction) {
			tx.conn.AddTable(table())
			tx.hook("trial", absent.chain, nftables.ChainHookPrerouting, 0)
		})
		if got := l.nameLacking(refusal, features()); !errors.Is(got, refusal) || strings.Contains(got.Error(), "modprobe") {
			t.Errorf("a kernel that has every feature gave: %v", got)
		}
		if got := l.nameLacking(refusal, append(features(), absent)); !strings.Contains(got.Error(), "modprobe nft_made_up") {
			t.Errorf("got: %v", got)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
