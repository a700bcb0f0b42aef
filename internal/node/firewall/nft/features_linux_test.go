//go:build e2e

package nft

import (
	"strings"
	"testing"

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
		absent := trial{feature{"a made-up kind of chain", "nft_made_up", true}, "made_up", nil}
		if lacks, err := l.lacking(append(trials(), absent)); err != nil || len(lacks) != 1 || !lacks[absent.feature] {
			t.Errorf("without an optional feature: %v, %v", lacks, err)
		}
		absent.optional = false
		if _, err := l.lacking(append(trials(), absent)); err == nil || !mayLack(err) || !strings.Contains(err.Error(), "nft_made_up") {
			t.Errorf("without a required feature: %v", err)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
