from outrider.sequence.sequence import Sequence

Request = Sequence
