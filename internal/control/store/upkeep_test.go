package store

import (
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// A full store takes few writes, so room has to come back without any. The
// writes end at different moments of upkeep's round, some while it compacts.
func TestHistoryStopsCountingAgainstTheQuotaWithNoFurtherWrite(t *testing.T) {
	for _, writing := range []time.Duration{0, 990 * time.Millisecond, 1020 * time.Millisecond, 1100 * time.Millisecond} {
		t.Run(writing.String(), func(t *testing.T) {
			t.Parallel()
			s, err := Open(t.Context(), Embedded{Dir: t.TempDir(), Quota: 1 << 20, History: time.Hour})
			must(t, err)
			t.Cleanup(s.Close)
			for i, began := 0, time.Now(); i < 30 || time.Since(began) < writing; i++ {
				write(t, s, secret("renewed", strings.Repeat("x", 100<<10)))
			}
			s.embedded.server.Server.Backend().ForceCommit()
			lab.Eventually(t, "room", func() error { return s.MayGrow(t.Context()) })
		})
	}
}
