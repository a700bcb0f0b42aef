package store_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestWhatIsSetAsideTakesNoRoomFromClaims(t *testing.T) {
	const quota = 1 << 20
	s, err := store.Open(t.Context(), store.Embedded{Dir: t.TempDir(), Quota: quota})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	for i := range 5 {
		_, err := s.Commit(t.Context(), nil, ledger.Txn{Writes: []ledger.Record{{Key: ledger.Key{Kind: ledger.KindPast, Name: fmt.Sprint(i)}, Value: make([]byte, quota/4)}}})
		if err != nil {
			t.Fatal(err)
		}
	}
	lab.Eventually(t, "the store to be full", func() error {
		if err := s.MayGrow(t.Context()); !errors.Is(err, store.ErrFull) {
			return errors.Join(errors.New("it is not full"), err)
		}
		return nil
	})
	s.SetAside(2 * quota)
	if err := s.MayGrow(t.Context()); err != nil {
		t.Error(err)
	}
}
